"""Logs finished runs to MLflow or W&B."""
