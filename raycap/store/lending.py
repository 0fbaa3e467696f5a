"""Copies borrowed rows into the result that has borrowed them, so that their lenders can be removed."""

from collections.abc import Container
from concurrent.futures import ThreadPoolExecutor

from raycap.store.checksums import Damaged
from raycap.store.results import LENDERS, RECORD, Result
from raycap.store.shards import Shard, shards_among

_COPIERS = 4


def take_over(result: Result, staying: Container[str]) -> int:
    """It then points only to the `staying` results. Returns the bytes that it grew by. It needs the lease."""
    if (record := result.record()) is None:
        return 0
    copied, damaged = set[str](), list[str]()

    def lenders_of(shard: Shard) -> set[str]:
        try:
            lenders = {each.folder.name for each in set(shard.holders().values()) if each is not shard}
            if all(name in staying for name in lenders):
                return lenders
            shard.write(shard.read())
            copied.add(shard.name)
        except Damaged:
            damaged.append(shard.name)
        return set()

    before = result.files()
    with ThreadPoolExecutor(_COPIERS) as pool:
        lenders = sorted(set().union(*pool.map(lenders_of, shards_among(result, before))))
    if damaged:
        result.reopen(sorted({*record.get("damaged", ()), *damaged}))
    sizes = {name: entry.size for name, entry in result.files().items() if name in copied}
    record = result.record() or record
    facts = {name: value for name, value in record["facts"].items() if name != LENDERS}
    facts |= {LENDERS: lenders} if lenders else {}
    result.write_record(RECORD, record | {"facts": facts, "files": record["files"] | sizes})
    return sum(size - before[name].size for name, size in sizes.items())
