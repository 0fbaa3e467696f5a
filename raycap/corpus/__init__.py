"""Corpora: their layout, tables and images, and the submissions made for them."""
