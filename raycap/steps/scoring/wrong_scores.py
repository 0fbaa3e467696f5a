"""Finds stored scores that a mended fault made wrong."""

import math

from raycap.steps.core.corrections import Correction, Stored


def _ranked_an_unknown_label(stored: Stored) -> bool:
    """Such a label was never predicted, and tied every image."""
    labels = stored.result.facts.get("labels", {}).values()
    return any(each["precision"] is None and math.isclose(each["auroc"] or 0, 0.5) for each in labels)


UNKNOWN_LABELS = Correction(
    "unknown-labels",
    "rows",
    "an earlier raycap gave an AUROC of 0.5 to labels that the model had no scores for",
    _ranked_an_unknown_label,
)
SENTENCE_SPLITTER = Correction(
    "sentence-splitter",
    "rows",
    "an earlier raycap split AlignScore's sentences by whatever was installed, and did not record what",
    lambda stored: any("alignscore" in name for name in stored.node.step.metrics),
)
