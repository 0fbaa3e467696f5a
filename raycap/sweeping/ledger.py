"""A sweep's record of finished configurations, from which it resumes."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

from raycap.store.folder import FORMAT, Garbled
from raycap.store.results import Result
from raycap.store.shards import parquet_bytes
from raycap.sweeping.space import Values


class Outcome(NamedTuple):
    trial: int
    values: Values
    score: float | None
    status: Literal["done", "stopped", "failed"] = "done"
    error: str | None = None


class Ledger:
    def __init__(self, folder: Result) -> None:
        self.folder = folder
        self.outcomes: dict[int, Outcome] = {}
        self.ignored_cap = False
        """Whether it has records of a release whose sweeps in memory ignored the limit on concepts."""

    def missing(self, count: int) -> list[int]:
        """Those of the first `count` trials that no job has finished by now."""
        names = sorted(name for name in self.folder.names() if name.endswith(".json"))
        with ThreadPoolExecutor(8) as pool:
            self.outcomes = {row[0]: Outcome(*row) for rows in pool.map(self._rows, names) for row in rows}
        return [number for number in range(count) if number not in self.outcomes]

    def _rows(self, name: str) -> list[list[Any]]:
        try:
            record = self.folder.read_record(name)
            self.ignored_cap |= "capped" not in record
            return list(record["outcomes"])
        except (FileNotFoundError, Garbled, KeyError):
            return []

    def add(self, outcomes: Sequence[Outcome]) -> None:
        """Failures are not stored, so that a rerun tries them again."""
        self.outcomes |= {outcome.trial: outcome for outcome in outcomes}
        if kept := [outcome for outcome in outcomes if outcome.status != "failed"]:
            # On one line: indenting a thousand configurations takes longer than scoring them.
            record = json.dumps({"format": FORMAT, "capped": True, "outcomes": kept}, allow_nan=False)
            self.folder.write(f"{kept[0].trial:07}.json", record.encode())

    def ranked(self, count: int) -> list[Outcome]:
        """The first `count` trials, best first. The earliest wins a tie."""
        outcomes = [outcome for outcome in self.outcomes.values() if outcome.trial < count]
        return sorted(outcomes, key=rank_of)


def rank_of(outcome: Outcome) -> tuple[bool, float, int]:
    return outcome.score is None, -(outcome.score or 0), outcome.trial


def results_table(outcomes: Sequence[Outcome]) -> bytes:
    """A column for each swept setting: plain where its values have one type, and JSON text otherwise."""
    columns: dict[str, list[Any]] = {"trial": [outcome.trial for outcome in outcomes]}
    # Row by row, because the outcomes lie all over memory.
    paths = list(outcomes[0].values)
    flat = [outcome.values[path] for outcome in outcomes for path in paths]
    for place, path in enumerate(paths):
        values = flat[place :: len(paths)]
        types = set(map(type, values)) - {type(None)}
        plain = types <= {int, float} or types in ({str}, {bool})
        columns[path] = values if plain else [json.dumps(value) for value in values]
    for name in ("score", "status", "error"):
        columns[name] = [getattr(outcome, name) for outcome in outcomes]
    return parquet_bytes(columns)
