"""Batched beam search and sampling over any decoder that can step."""
