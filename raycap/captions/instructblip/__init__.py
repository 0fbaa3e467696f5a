"""InstructBLIP: loading, assembling and running it."""
