"""Applies a function that may fail on a few rows. Each failure is recorded, and too many stop the step."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from raycap.errors import RaycapError
from raycap.steps.core.batching import Batches
from raycap.steps.core.contract import Context, Facts, Node, Stage
from raycap.steps.core.row_mapping import ShardReader, ShardWork, paired_with, run_missing
from raycap.store.results import Result
from raycap.store.shards import Rows, Shard

NOTES = ".notes.json"
# So many in a row mean a dead server, whose timeouts would take hours to use up a large split's share.
STREAK = 20


class Outcome(NamedTuple):
    row: list[str]
    failure: str | None = None
    """Why the row holds only a stand-in."""
    tried: bool = True
    """A row that needed no work says nothing of how well the work goes."""


Attempt = Callable[..., Sequence[Outcome]]
"""Takes a batch's IDs and then each input's values."""


def map_fallibly(
    context: Context,
    splits: Sequence[str],
    inputs: Sequence[Node],
    build: Callable[[], Attempt],
    batch_size: int,
    share: float,
) -> dict[str, Facts]:
    """As `map_rows`, for text. It is an error if over `share` of the rows tried in a split fail."""
    if context.on_stage:
        context.on_stage(Stage(inputs, build, batch_size, fallible=True))
        return {split: {} for split in splits}
    node, sizes = context.node, {split: len(context.corpus.splits[split].ids) for split in splits}
    for split in splits:
        _forget_failures(node, split)

    budget = _Budget(node.name, 1 if context.is_part else share, sizes)
    run_missing(
        context,
        splits,
        _Attempts(build, Batches(node.name, batch_size), budget),
        paired_with(context, splits, inputs),
    )
    facts = {}
    for split in splits:
        notes = _notes(node.rows[split]).values()
        reasons = [reason for note in notes for reason in note["failed"].values()]
        skipped = sum(note["skipped"] for note in notes)
        budget.require_few(split, reasons, skipped)
        if reasons:
            context.progress.say(f"Warning: {node.name}: {len(reasons):,} rows of '{split}' failed.")
        facts[split] = {"failed": len(reasons), "skipped": skipped}
    return facts


def _note_name(shard: Shard) -> str:
    return f"{shard.number:06}{NOTES}"


def _notes(result: Result) -> dict[str, Any]:
    return {name: json.loads(result.read(name)) for name in sorted(result.names()) if name.endswith(NOTES)}


def _forget_failures(node: Node, split: str) -> None:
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


class _Budget(NamedTuple):
    step: str
    share: float
    sizes: Mapping[str, int]

    def require_few(self, split: str, reasons: Sequence[str], skipped: int = 0) -> None:
        rows = self.sizes[split] - skipped
        if len(reasons) > self.share * rows + 1e-9:
            count = f"{len(reasons):,} of {rows:,} rows in '{split}'"
            raise self._error(f"{count} failed, which is over max_failures ({self.share:g})", reasons)

    def require_alive(self, streak: Sequence[str]) -> None:
        if len(streak) >= STREAK and self.share < 1:
            raise self._error(f"{len(streak)} rows failed one after another", streak)

    def _error(self, what: str, reasons: Sequence[str]) -> RaycapError:
        usual = Counter(reasons).most_common(1)[0][0]
        return RaycapError(f"{self.step}: {what}. Most often: {usual}\nThe next run tries these rows again.")


@dataclass
class _Attempts(ShardReader):
    """A worker stops on what it has seen itself. The driver adds up all the workers' failures at the end."""

    budget: _Budget
    seen: dict[str, dict[str, str]] = field(default_factory=dict)
    streak: list[str] = field(default_factory=list)

    def write(self, item: ShardWork, inputs: list[Rows]) -> int:
        ids, seen = inputs[0].ids, self.seen.setdefault(item.split, {})
        outcomes: dict[str, Outcome] = {}
        for keys, attempted in self.batches.map(self.compute, inputs):
            for key, outcome in zip(keys, attempted, strict=True):
                outcomes[key] = outcome
                if outcome.failure:
                    seen[key] = outcome.failure
                    self.streak = [*self.streak[1 - STREAK :], outcome.failure]
                elif outcome.tried:
                    self.streak = []
            self.budget.require_few(item.split, list(seen.values()))
            self.budget.require_alive(self.streak)
        note = {
            "failed": {key: each.failure for key, each in outcomes.items() if each.failure},
            "skipped": sum(not each.tried for each in outcomes.values()),
        }
        # The shard goes last, because its presence marks the work as done.
        if any(note.values()):
            item.output.folder.write(_note_name(item.output), json.dumps(note).encode())
        else:
            item.output.folder.remove(_note_name(item.output))
        self.store(item.output, Rows(ids, [each.row for each in outcomes.values()]))
        return item.images
