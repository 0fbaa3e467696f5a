"""Finds the images that a finished result lacks and did not reject, from the store alone."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from raycap.store.checksums import Damaged
from raycap.store.digests import Digests
from raycap.store.image_digests import ImageDigests
from raycap.store.manifest import hashes_of
from raycap.store.results import Result
from raycap.store.shards import Shard, shards_among

_READERS = 8


def short_shards(result: Result) -> list[str]:
    """Nothing can be said once the split's manifest, or an earlier step's record, has been deleted."""
    if not (lineage := _lineage(result)) or "rows" not in lineage[0]["identity"]:
        return []
    shards = {shard.number: shard for shard in shards_among(result, lineage[0].get("files", ()))}
    first = next((each["identity"] for each in lineage if "images" in each["identity"]), None)
    if not (shards and first):
        return []
    if (manifest := ImageDigests(Digests(result.parent), None).manifest(first["images"])) is None:
        return []
    with ThreadPoolExecutor(_READERS) as pool:
        held = dict(zip(shards, pool.map(_hashed_ids, shards.values()), strict=True))
    readable = {number: each for number, each in held.items() if each is not None}
    rejected = hashes_of(key for each in lineage for key in each["facts"].get("rejects", ()))
    lost = np.flatnonzero(~np.isin(manifest.names, np.concatenate([rejected, *readable.values()])))
    return [shards[number].name for number in np.unique(lost // first["shard_size"]) if number in readable]


def _lineage(result: Result) -> list[dict[str, Any]]:
    """Its record, and those of all the rows that it was computed from. Empty if one is missing."""
    names, records = [result.name], []
    for name in names:
        if (record := Result(f"{result.parent.address}/{name}").record()) is None:
            return []
        records.append(record)
        inputs = {each for group in record["identity"].get("rows", {}).values() for each in group}
        names += sorted(inputs.difference(names))
    return records


def _hashed_ids(shard: Shard) -> np.ndarray | None:
    """A shard that cannot be read is damaged, which is another matter."""
    try:
        return hashes_of(shard.ids())
    except Damaged:
        return None
