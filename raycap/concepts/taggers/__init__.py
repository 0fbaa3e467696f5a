"""The models that score or predict an image's concepts."""
