"""Puts a result together from rows that other results have. Text is copied, and arrays are borrowed."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from raycap.job.execution.counting import WRITTEN, has_shards, rejected
from raycap.job.plan import Plan
from raycap.steps.core.contract import Facts, Node
from raycap.steps.core.precisions import PRECISION, note_precision
from raycap.store.checksums import Damaged
from raycap.store.results import LENDERS, PASSED, Result
from raycap.store.shards import Rows, Shard

_THREADS = 8


class Source(NamedTuple):
    result: Result
    rows: np.ndarray
    """Each image's place in the split that this result is of, or -1 if it comes from another."""


def join_rows(node: Node, split: str, plan: Plan, sources: Sequence[Source], passes: bool) -> Facts:
    """Writes the node's shards, unless its rows pass, and returns what its record should say.

    Raises `Damaged` if a source lacks a row, or points to one that is not there.
    """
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
    if not has_shards(node):
        return facts
    absent, stored = rejected(node, split, facts) or set(), result.names()
    held_ids = lru_cache(16 * _THREADS)(Shard.held_ids)

    @lru_cache(4 * _THREADS)
    def rows_of(source: int, number: int) -> dict[str, Any]:
        shard = Shard(sources[source].result, number, node.has_text)
        return dict(zip(*shard.read(), strict=True)) if node.has_text else shard.checked_holders(held_ids)

    def write(shard: Shard) -> tuple[int, set[str]]:
        """Returns the number of its rows, and its lenders."""
        span, found = slice(shard.number * size, (shard.number + 1) * size), {}
        for place, key in enumerate(keys := ids[span], span.start):
            source = next(number for number, each in enumerate(sources) if each.rows[place] >= 0)
            if key in (rows := rows_of(source, number := int(sources[source].rows[place]) // size)):
                found[key] = rows[key]
            elif key not in absent:
                raise Shard(sources[source].result, number, node.has_text).damage
        if rejects := {key: facts["rejects"][key] for key in keys if key in facts.get("rejects", ())}:
            shard.note_rejects(rejects)
        if node.has_text or not found:
            shard.write(Rows(list(found), list(found.values()) if node.has_text else np.zeros(0, np.float32)))
            return len(found), set()
        # Values that it has from earlier are never replaced by pointers, since others may point to them.
        with suppress(Damaged):
            if shard.name in stored and shard.held_ids() == found.keys():
                return len(found), set()
        lenders = {each.folder.name for each in set(found.values())}
        if result.name in lenders:
            raise shard.damage
        shard.borrow(found)
        return len(found), lenders

    with ThreadPoolExecutor(_THREADS) as pool:
        counts, lenders = zip(*pool.map(write, node.shards(split)), strict=True)
    lent = sorted(set().union(*lenders))
    return facts | {WRITTEN: sum(counts)} | ({LENDERS: lent} if lent else {})


def _rejects(ids: Sequence[str], sources: Sequence[Source]) -> dict[str, str]:
    found = [
        (place, key, reason)
        for each in sources
        for key, reason in each.result.facts["rejects"].items()
        if key in ids and each.rows[place := ids.index(key)] >= 0
    ]
    return {key: reason for _, key, reason in sorted(found)}
