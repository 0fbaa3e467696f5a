"""Finds, loads and ships the user's own code. It needs only the standard library."""
