"""Applies a finished run to another labelled corpus, and scores it there."""
