"""`raycap bench`: times the user's own job on the user's own cluster."""
