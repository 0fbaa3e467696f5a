"""A sweep's record of finished configurations, from which it resumes."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from raycap.job.space import Values
from raycap.store.folder import Folder
from raycap.store.shards import parquet_bytes


class Outcome(NamedTuple):
    trial: int
    values: Values
    score: float | None
    status: Literal["done", "stopped", "failed"] = "done"
    error: str | None = None


class Ledger:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        records = [folder.read_record(name) for name in folder.names() if name.endswith(".json")]
        self.outcomes = {row[0]: Outcome(*row) for record in records for row in record["outcomes"]}

    def add(self, outcomes: Sequence[Outcome]) -> None:
        """Failures are not stored, so that a rerun tries them again."""
        self.outcomes |= {outcome.trial: outcome for outcome in outcomes}
        if kept := [outcome for outcome in outcomes if outcome.status != "failed"]:
            self.folder.write_record(f"{kept[0].trial:07}.json", {"outcomes": kept})

    def ranked(self, count: int) -> list[Outcome]:
        """The first `count` trials, best first. The earliest wins a tie."""
        outcomes = [outcome for outcome in self.outcomes.values() if outcome.trial < count]
        return sorted(outcomes, key=lambda each: (each.score is None, -(each.score or 0), each.trial))


def results_table(outcomes: Sequence[Outcome]) -> bytes:
    """A column for each swept setting: plain where its values have one type, and JSON text otherwise."""
    columns: dict[str, list[Any]] = {"trial": [outcome.trial for outcome in outcomes]}
    for path in outcomes[0].values:
        values = [outcome.values[path] for outcome in outcomes]
        types = {type(value) for value in values if value is not None}
        plain = types <= {int, float} or types in ({str}, {bool})
        columns[path] = values if plain else [json.dumps(value) for value in values]
    for name in ("score", "status", "error"):
        columns[name] = [getattr(outcome, name) for outcome in outcomes]
    return parquet_bytes(columns)
