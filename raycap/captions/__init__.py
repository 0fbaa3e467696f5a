"""InstructBLIP: loading, assembling, fine-tuning and captioning."""
