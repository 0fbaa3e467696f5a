"""`raycap doctor`: checks a machine or a cluster before a job pays for it."""
