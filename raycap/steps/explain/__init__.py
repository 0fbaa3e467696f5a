"""Steps that show where in an image each term is."""
