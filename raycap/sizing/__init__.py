"""The arithmetic by which each step estimates its own memory and disk, from configs alone."""
