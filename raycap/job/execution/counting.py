"""Keeps a result from being finished unless it has a row for each image that was not rejected."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import lru_cache, partial
from itertools import chain

from raycap.errors import RaycapError
from raycap.job.plan import Plan
from raycap.pieces import Each, pieces_of
from raycap.steps.core.contract import Facts, Node
from raycap.steps.core.stage import StagedStep
from raycap.store.checksums import Damaged
from raycap.store.results import LENDERS, PASSED
from raycap.store.shards import Shard

WRITTEN = "written"
"""Among the facts on their way to a record: how many rows the workers, or a join, have just written."""
_SHARDS_A_PIECE = 128


def has_shards(node: Node) -> bool:
    """Whether its stored rows are one for each image."""
    return node.step.yields != "metrics" and not (
        isinstance(node.step, StagedStep) and node.step.stands_aside
    )


def rejected(node: Node, split: str, facts: Facts) -> set[str] | None:
    """By it, whose facts these are, or on the way to it. None while a record of that is missing."""
    found = set(facts.get("rejects", ()))
    for each in node.lineage()[:-1]:
        if each.step.yields == "pixels" and split in each.rows:
            if (record := each.rows[split].record()) is None:
                return None
            found.update(record["facts"].get("rejects", ()))
    return found


def counted(node: Node, split: str, plan: Plan, facts: Facts, is_resumed: bool, each: Each) -> Facts:
    """The facts to record. Shards are opened only if the rows that were just written are not all of them."""
    written = (facts := dict(facts)).pop(WRITTEN, None)
    if PASSED in facts or not has_shards(node):
        return facts
    images, rejects = len(plan.corpus.splits[split].ids), rejected(node, split, facts)
    if rejects is not None and written == images - len(rejects):
        return facts
    shards = node.shards(split)
    pieces = pieces_of(len(shards), _SHARDS_A_PIECE)
    found = list(chain(*each([partial(_contents, shards[part.start : part.stop]) for part in pieces])))
    due = [0] * len(shards) if rejects is None else _due(plan, split, rejects)
    if not (short := [shard for shard in shards if found[shard.number][0] < due[shard.number]]):
        lenders = sorted({name for _, names in found for name in names})
        return facts | ({LENDERS: lenders} if lenders else {})
    for shard in short:
        shard.folder.remove(shard.name)
    _require_whole_inputs(node, split, short[0].number, due[short[0].number])
    if is_resumed and isinstance(node.step, StagedStep):
        raise short[0].damage
    lost = sum(due[shard.number] - max(0, found[shard.number][0]) for shard in short)
    raise RaycapError(
        f"{node.name} gave no row for {lost:,} of the {images:,} images in '{split}', nor a reason."
    )


def _due(plan: Plan, split: str, rejects: Collection[str]) -> list[int]:
    """The rows that each shard must have."""
    ids, size = plan.corpus.splits[split].ids, plan.job.shard_size
    fewer = Counter(ids.index(key) // size for key in rejects if key in ids)
    return [len(rows) - fewer[number] for number, rows in enumerate(pieces_of(len(ids), size))]


def _require_whole_inputs(node: Node, split: str, number: int, due: int) -> None:
    for each in node.lineage()[:-1]:
        is_stored = split in each.rows and each.rows[split].has_rows and has_shards(each)
        if is_stored and len(each.shard(split, number).ids()) < due:
            raise each.shard(split, number).damage


def _contents(shards: Sequence[Shard]) -> list[tuple[int, Iterable[str]]]:
    """Each shard's number of rows, which is -1 if it is damaged, and its lenders."""
    held_ids = lru_cache(8)(Shard.held_ids)

    def of(shard: Shard) -> tuple[int, Iterable[str]]:
        try:
            if shard.is_text:
                return len(shard.ids()), ()
            holders = shard.checked_holders(held_ids)
        except Damaged:
            return -1, ()
        return len(holders), {each.folder.name for each in set(holders.values()) if each is not shard}

    return list(map(of, shards))
