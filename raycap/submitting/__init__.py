"""`raycap submit`: sends a job to a cluster, and follows it there."""
