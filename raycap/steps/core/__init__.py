"""What every step is built on."""
