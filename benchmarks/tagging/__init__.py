"""Tagging, thresholds and ensembles."""
