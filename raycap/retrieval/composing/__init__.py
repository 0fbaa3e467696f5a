"""Writes a caption from the phrases of similar images' captions."""
