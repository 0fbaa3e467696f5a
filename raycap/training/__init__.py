"""The one training loop. It needs DeepSpeed and a process group, but not Ray."""
