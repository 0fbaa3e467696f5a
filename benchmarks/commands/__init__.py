"""Whole commands: how they start, scale and use memory."""
