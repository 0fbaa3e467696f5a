"""Captions rewritten from drafts, references and tags."""
