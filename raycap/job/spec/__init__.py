"""Reads job files, and checks them against their schema."""
