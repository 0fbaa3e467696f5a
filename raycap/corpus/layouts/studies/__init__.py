"""Which images make up each study."""
