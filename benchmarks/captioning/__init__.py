"""Decoding, and scoring captions."""
