"""Reads tables of labels and numbers, as people really save them."""
