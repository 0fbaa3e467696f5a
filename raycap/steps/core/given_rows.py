"""Stores rows that were read from the user's files as a step's result."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from raycap.errors import InputError, sample
from raycap.steps.core.contract import Context
from raycap.store.shards import Rows, Shard

_WRITERS = 4


def store_given_rows(context: Context, splits: Sequence[str], rows: Rows, files: str) -> None:
    place = {key: row for row, key in enumerate(rows.ids)}

    def write(split: str, shard: Shard) -> None:
        ids = context.shard_ids(split, shard.number)
        places = [place[key] for key in ids]
        shard.write(Rows(ids, [rows.values[row] for row in places] if shard.is_text else rows.values[places]))

    for split in splits:
        if missing := [key for key in context.corpus.splits[split].ids if key not in place]:
            raise InputError(
                f"{files}: no {context.node.step.yields} for {len(missing):,} images of '{split}': "
                f"{sample(missing)}."
            )
        with ThreadPoolExecutor(_WRITERS) as pool:
            list(pool.map(partial(write, split), context.node.shards(split)))
