"""Answers HTTP requests with a finished run's predictions."""
