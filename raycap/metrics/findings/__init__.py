"""Reads which findings an English text states, how surely and on which side."""
