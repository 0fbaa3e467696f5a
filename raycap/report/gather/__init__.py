"""Gathers each section of report.html from a finished run's stored results."""
