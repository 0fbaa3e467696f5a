"""Runs a decoder-only language model so that all the texts of one prompt share its pass and its cache."""
