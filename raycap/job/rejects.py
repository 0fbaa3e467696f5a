"""The images that could not be read, and how many of them a job bears."""

import math
from collections import Counter
from collections.abc import Iterable

from raycap.errors import InputError
from raycap.steps.core.contract import Node

MAX_REJECTS = 0.05


def rejects_of(nodes: Iterable[Node]) -> dict[tuple[str, str], str]:
    """The reason for each (split, ID), from the decoded splits that are stored."""
    return {
        (split, key): reason
        for node in nodes
        if node.step.yields == "pixels"
        for split, result in node.rows.items()
        if result.is_stored
        for key, reason in result.facts["rejects"].items()
    }


def require_few(split: str, images: int, reasons: list[str], share: float) -> None:
    """The allowance is rounded up, so that one bad file does not fail a small split."""
    if len(reasons) > math.ceil(share * images) or len(reasons) == images:
        commonest, count = Counter(reasons).most_common(1)[0]
        raise InputError(
            f"{len(reasons):,} of the {images:,} images in '{split}' cannot be read "
            f"({count:,}: {commonest}). "
            + (
                "Mend the files."
                if len(reasons) == images
                else f"Mend the files, or raise max_rejects from {share:g}."
            )
        )
