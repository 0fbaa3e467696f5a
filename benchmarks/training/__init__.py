"""Training steps, checkpoints and their memory."""
