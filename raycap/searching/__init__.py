"""Searches the images that `raycap embed` has embedded, and finds the copies among them."""
