"""Replaces the stored results that a mended fault made wrong, and keeps all the others."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from raycap.corpus.corpus import Split
from raycap.store.folder import Folder, Garbled
from raycap.store.lost_rows import short_shards
from raycap.store.results import Result, result_for

MADE_WITH = "corrections"
"""The fact that names the corrections that a result was computed with."""
VERDICTS = "corrections"
"""The folder of a store that says which older results were found wrong."""


class Stored(NamedTuple):
    """A result from before a correction."""

    node: Any
    result: Result
    split: Split | None = None
    """For rows, the images that they are of."""
    fs: Any = None
    """The file system of those images."""


class Correction(NamedTuple):
    name: str
    part: Literal["fit", "rows"]
    why: str
    """What was wrong, for the user. It follows "is computed again, because"."""
    affects: Callable[[Stored], bool]
    """Where rows have passed and were not stored, it must judge by the files alone."""


LOST_ROWS = Correction(
    "lost-rows",
    "rows",
    "an earlier raycap left out some of its images",
    lambda stored: bool(stored.result.facts.get("timed", {}).get("resumed") and short_shards(stored.result)),
)
"""It concerns every step."""


def corrections_of(step: Any) -> list[Correction]:
    """Its own, and those that concern every step."""
    random_weights = Correction(
        "random-weights",
        "fit" if step.fits else "rows",
        "an earlier raycap made up the weights that its model's checkpoint lacks",
        lambda stored: bool(step.checkpoint_faults(stored.node.models)),
    )
    return [*step.corrections, LOST_ROWS, *[random_weights] * bool(step.model_names())]


def verdict_on(result: Result, correction: Correction) -> bool | None:
    """Whether the store remembers it as wrong."""
    with suppress(FileNotFoundError, Garbled, KeyError):
        return bool((result.parent / VERDICTS).read_record(_verdict_name(result, correction))["wrong"])
    return None


def condemn(result: Result, correction: Correction) -> None:
    """Its job will compute it again, with all that is built on it."""
    Verdicts({_verdict_name(result, correction): True}).keep(result.parent)


def _verdict_name(result: Result, correction: Correction) -> str:
    return f"{result.name}.{correction.name}.json"


@dataclass
class Verdicts:
    """Judges each older result once. The verdict outlives the result, which may be deleted later."""

    new: dict[str, bool] = field(default_factory=dict)

    def applied(
        self,
        store: Folder,
        label: str,
        identity: dict[str, Any],
        corrections: Iterable[Correction],
        of: Callable[[Result], Stored],
    ) -> tuple[dict[str, Any], list[str]]:
        """The identity to use, and the reasons why it is not the given one.

        A wrong result's replacement gets a fingerprint of its own, so that whatever is built on it does too.
        """
        reasons = []
        for correction in corrections:
            if self._is_wrong(of(result_for(store, label, identity)), correction):
                identity = identity | {"corrected": [*identity.get("corrected", ()), correction.name]}
                reasons.append(correction.why)
        return identity, reasons

    def _is_wrong(self, stored: Stored, correction: Correction) -> bool:
        name, result = _verdict_name(stored.result, correction), stored.result
        if (verdict := verdict_on(result, correction)) is not None:
            return verdict
        if not result.is_stored or correction.name in result.facts.get(MADE_WITH, ()):
            return False
        self.new[name] = correction.affects(stored)
        return self.new[name]

    def keep(self, store: Folder) -> None:
        while self.new:
            name, wrong = self.new.popitem()
            (store / VERDICTS).write_record(name, {"wrong": wrong})
