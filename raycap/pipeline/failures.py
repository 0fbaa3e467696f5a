"""Stages that may fail on a few rows. Each failure is recorded, and too many stop the step."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from raycap.errors import RaycapError
from raycap.steps.core.contract import Facts, Node
from raycap.steps.core.stage import Outcome
from raycap.store.results import Result
from raycap.store.shards import Shard

NOTES = ".notes.json"
# So many in a row mean a dead server, whose timeouts would take hours to use up a large split's share.
STREAK = 20


@dataclass
class Budget:
    """A worker stops on what it has seen itself. The driver adds up all the workers' failures at the end."""

    step: str
    share: float
    sizes: Mapping[str, int]
    _seen: dict[str, dict[str, str]] = field(default_factory=dict)
    _streak: list[str] = field(default_factory=list)

    def see(self, split: str, ids: Sequence[str], outcomes: Sequence[Outcome]) -> None:
        seen = self._seen.setdefault(split, {})
        for key, outcome in zip(ids, outcomes, strict=True):
            if outcome.failure:
                seen[key] = outcome.failure
                self._streak = [*self._streak[1 - STREAK :], outcome.failure]
            elif outcome.tried:
                self._streak = []
        self._require_few(split, list(seen.values()))
        if len(self._streak) >= STREAK and self.share < 1:
            raise self._error(f"{len(self._streak)} rows failed one after another", self._streak)

    def settle(self, split: str, result: Result) -> Facts:
        """Call it once all of the split's shards are stored. Returns what its record should say."""
        notes = _notes(result).values()
        reasons = [reason for note in notes for reason in note["failed"].values()]
        skipped = sum(note["skipped"] for note in notes)
        self._require_few(split, reasons, skipped)
        return {"failed": len(reasons), "skipped": skipped}

    def _require_few(self, split: str, reasons: Sequence[str], skipped: int = 0) -> None:
        rows = self.sizes[split] - skipped
        if len(reasons) > self.share * rows + 1e-9:
            count = f"{len(reasons):,} of {rows:,} rows in '{split}'"
            raise self._error(f"{count} failed, which is over max_failures ({self.share:g})", reasons)

    def _error(self, what: str, reasons: Sequence[str]) -> RaycapError:
        usual = Counter(reasons).most_common(1)[0][0]
        return RaycapError(f"{self.step}: {what}. Most often: {usual}\nThe next run tries these rows again.")


def unwrapped(ids: Sequence[str], outcomes: Sequence[Outcome]) -> tuple[list[list[str]], dict[str, str], int]:
    """The rows, the reason for each ID that failed, and how many were skipped."""
    failed = {key: each.failure for key, each in zip(ids, outcomes, strict=True) if each.failure}
    return [each.row for each in outcomes], failed, sum(not each.tried for each in outcomes)


def note_failures(shard: Shard, failed: Mapping[str, str], skipped: int) -> None:
    if failed or skipped:
        shard.folder.write(_note_name(shard), json.dumps({"failed": failed, "skipped": skipped}).encode())
    else:
        shard.folder.remove(_note_name(shard))


def forget_failures(node: Node, split: str) -> None:
    """An unfinished run's shards with failed rows are done again.

    Not those of a finished result that is being mended, since later steps have been built on them.
    """
    if node.rows[split].record():
        return
    spoilt = {name for name, note in _notes(node.rows[split]).items() if note["failed"]}
    for shard in node.shards(split):
        if _note_name(shard) in spoilt:
            shard.folder.remove(shard.name)
            shard.folder.remove(_note_name(shard))


def _note_name(shard: Shard) -> str:
    return f"{shard.number:06}{NOTES}"


def _notes(result: Result) -> dict[str, Any]:
    return {name: json.loads(result.read(name)) for name in sorted(result.names()) if name.endswith(NOTES)}
