"""Turns plain values into one self-contained HTML page."""
