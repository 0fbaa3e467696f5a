"""The caption metrics that need a model. Nothing else in `metrics` imports torch."""
