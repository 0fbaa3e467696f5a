"""Loads pretrained models, puts them on a device, and decodes text with them."""
