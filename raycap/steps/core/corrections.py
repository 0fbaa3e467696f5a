"""Replaces the stored results that a mended fault made wrong, and keeps all the others."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple

from raycap.corpus.corpus import Split
from raycap.store.results import Result

MADE_WITH = "corrections"
"""The fact that names the corrections that a result was computed with."""


class Stored(NamedTuple):
    """A result from before a correction."""

    node: Any
    result: Result
    split: Split | None
    """For rows, the images that they are of."""


class Correction(NamedTuple):
    name: str
    part: Literal["fit", "rows"]
    why: str
    """What was wrong, for the user. It follows "is computed again, because"."""
    affects: Callable[[Stored], bool]


def corrected(
    identity: dict[str, Any],
    result_of: Callable[[dict[str, Any]], Result],
    corrections: Iterable[Correction],
    node: Any,
    split: Split | None = None,
) -> tuple[dict[str, Any], list[str]]:
    """The identity to use, and the reasons why a stored result is passed over.

    A wrong result's replacement gets a fingerprint of its own, so that whatever is built on it does too.
    """
    reasons = []
    for correction in corrections:
        marked = identity | {"corrected": [*identity.get("corrected", ()), correction.name]}
        old = result_of(identity)
        if result_of(marked).is_stored:
            identity = marked
        elif old.is_stored and _is_wrong(old.facts, correction, Stored(node, old, split)):
            identity = marked
            reasons.append(correction.why)
    return identity, reasons


def _is_wrong(facts: Mapping[str, Any], correction: Correction, stored: Stored) -> bool:
    return correction.name not in facts.get(MADE_WITH, ()) and correction.affects(stored)
