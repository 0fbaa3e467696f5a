"""Images that could not be read, and rows that a step failed on."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from raycap.job.finished_run import Finished
from raycap.job.rejects import rejects_of
from raycap.pipeline.failures import NOTES
from raycap.report.render.page import Faults
from raycap.store.results import Result

_REASONS, _IDS = 10, 3


def rejected(run: Finished) -> Faults:
    rejects = rejects_of(run.graph.nodes.values())
    by_split = Counter(split for split, _ in rejects)
    return Faults(None, dict(by_split), _grouped((key, reason) for (_, key), reason in rejects.items()))


def failed(run: Finished) -> list[Faults]:
    """The fact `failed` counts a split's rows, and the notes beside its shards give their reasons."""
    found = []
    for node in run.graph.nodes.values():
        if counts := {
            split: count for split, rows in node.rows.items() if (count := rows.facts.get("failed"))
        }:
            pairs = (pair for split in counts for pair in _reasons(node.rows[split]))
            found.append(Faults(node.name, counts, _grouped(pairs)))
    return found


def _reasons(result: Result) -> Iterator[tuple[str, str]]:
    for name in sorted(result.names()):
        if name.endswith(NOTES):
            yield from json.loads(result.read(name))["failed"].items()


def _grouped(pairs: Iterable[tuple[str, str]]) -> list[tuple[str, int, list[str]]]:
    ids = defaultdict(list)
    for key, reason in pairs:
        ids[reason].append(key)
    commonest = sorted(ids, key=lambda reason: -len(ids[reason]))[:_REASONS]
    return [(reason, len(ids[reason]), ids[reason][:_IDS]) for reason in commonest]
