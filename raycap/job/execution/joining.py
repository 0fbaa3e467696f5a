"""Puts a result together from rows that other results have. Text is copied, and arrays are borrowed."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from raycap.job.plan import Plan
from raycap.steps.core.contract import Facts, Node
from raycap.steps.core.precisions import PRECISION, note_precision
from raycap.store.results import LENDERS, PASSED, Result
from raycap.store.shards import Rows, Shard

_THREADS = 8


class Source(NamedTuple):
    result: Result
    rows: np.ndarray
    """Each image's place in the split that this result is of, or -1 if it comes from another."""


def join_rows(node: Node, split: str, plan: Plan, sources: Sequence[Source], passes: bool) -> Facts:
    """Writes the node's shards, unless its rows pass, and returns what its record should say."""
    ids, size, result = plan.corpus.splits[split].ids, plan.job.shard_size, node.rows[split]
    facts = {name: value for each in sources for name, value in each.result.facts.items()}
    note_precision(result, {name for each in sources for name in each.result.facts.get(PRECISION, ())})
    if "bf16" in facts:
        facts["bf16"] = any(each.result.facts.get("bf16") for each in sources)
    if "rejects" in facts:
        facts["rejects"] = _rejects(ids, sources)
    facts = {name: value for name, value in facts.items() if name not in (LENDERS, PASSED)}
    if passes:
        return facts | {PASSED: True}

    @lru_cache(4 * _THREADS)
    def rows_of(source: int, number: int) -> dict[str, Any]:
        shard = Shard(sources[source].result, number, node.has_text)
        return dict(zip(*shard.read(), strict=True)) if node.has_text else shard.holders()

    def write(shard: Shard) -> set[str]:
        span, found = slice(shard.number * size, (shard.number + 1) * size), {}
        for place, key in enumerate(keys := ids[span], span.start):
            source = next(number for number, each in enumerate(sources) if each.rows[place] >= 0)
            if key in (rows := rows_of(source, int(sources[source].rows[place]) // size)):
                found[key] = rows[key]
        if rejects := {key: facts["rejects"][key] for key in keys if key in facts.get("rejects", ())}:
            shard.note_rejects(rejects)
        if node.has_text or not found:
            shard.write(Rows(list(found), list(found.values()) if node.has_text else np.zeros(0, np.float32)))
            return set()
        shard.borrow(found)
        return {each.folder.name for each in found.values()}

    # A step may have a record and no rows, as tokens that are computed where they are used do.
    if not (sources[0].result.record() or {}).get("files"):
        return facts
    with ThreadPoolExecutor(_THREADS) as pool:
        lenders = sorted(set().union(*pool.map(write, node.shards(split))))
    return facts | ({LENDERS: lenders} if lenders else {})


def _rejects(ids: Sequence[str], sources: Sequence[Source]) -> dict[str, str]:
    found = [
        (place, key, reason)
        for each in sources
        for key, reason in each.result.facts["rejects"].items()
        if key in ids and each.rows[place := ids.index(key)] >= 0
    ]
    return {key: reason for _, key, reason in sorted(found)}
