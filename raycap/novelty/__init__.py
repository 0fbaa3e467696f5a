"""Tells which images are unlike the training images, from their pixels alone."""
