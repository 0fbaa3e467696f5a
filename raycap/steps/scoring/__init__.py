"""Scores predictions against the gold labels."""
