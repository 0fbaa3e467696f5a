"""Concept detection: taggers, thresholds and ensembles. A concept is predicted where score >= threshold."""

from raycap.concepts.thresholds import best_threshold, per_label_thresholds

__all__ = ["best_threshold", "per_label_thresholds"]
