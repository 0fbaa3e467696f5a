"""Concept detection: taggers, thresholds and ensembles. A concept is predicted where score >= threshold."""

from raycap.concepts.per_label import per_label_thresholds
from raycap.concepts.thresholds import best_threshold

__all__ = ["best_threshold", "per_label_thresholds"]
