"""`raycap sweep`: searches a job's settings."""
