"""The challenge's metrics, image by image."""
