"""Steps that find similar images."""
