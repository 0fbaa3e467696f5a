"""A second epoch's reading from S3 at 30 ms a request, against the same shards on a local disk."""

import asyncio
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.timing import in_turns, timed
from raycap.environment import variables
from raycap.store.folder import Folder
from raycap.store.shard_cache import LIMIT
from raycap.store.shards import RowReader, Rows, Shard
from raycap.training.batches import READ_AHEAD, cut, epoch_order

SHARDS, ROWS, BATCH, SHAPE = 16, 256, 16, (224, 224, 3)
DELAY = 0.03
IDS = [f"image{row}" for row in range(SHARDS * ROWS)]


def _written(folder: Folder) -> list[Shard]:
    shards = [Shard(folder, number, False) for number in range(SHARDS)]
    for shard, ids in zip(shards, np.reshape(IDS, (SHARDS, ROWS)).tolist(), strict=True):
        shard.write(Rows(ids, np.random.default_rng(shard.number).integers(0, 256, (ROWS, *SHAPE), np.uint8)))
    return shards


def _epoch(reader: RowReader) -> float:
    """Rows a second, read in training's order and on as many threads."""
    batches = [[IDS[row] for row in rows] for rows in cut(epoch_order(len(IDS), 0, 1), BATCH)]
    with ThreadPoolExecutor(READ_AHEAD) as pool:
        seconds, count = timed(lambda: sum(pool.map(lambda keys: len(reader.read(keys)), batches)))
    return float(count / seconds)


def measure(repeats: int = 5) -> dict[str, Any]:
    serving_s3, requests = import_module("tests.s3").serving_s3, []
    with TemporaryDirectory() as scratch, serving_s3(Path(scratch, "s3")) as server, variables(server.env):
        local, remote = _written(Folder(Path(scratch, "disk"))), _written(Folder(f"{server.bucket}/pixels"))
        client = type(remote[0].folder.fs)
        call = client._call_s3

        async def delayed(*arguments: Any, **options: Any) -> Any:
            requests.append(arguments[1])
            await asyncio.sleep(DELAY)
            return await call(*arguments, **options)

        with mock.patch.object(client, "_call_s3", delayed):
            with mock.patch.dict(os.environ, {LIMIT: "0"}):
                uncached = _epoch(RowReader(remote))
            ours, disk = RowReader(remote), RowReader(local)
            first, _ = _epoch(ours), _epoch(disk)
            requests.clear()
            turns = in_turns(
                {"raycap": partial(_epoch, ours), "peer": partial(_epoch, disk)}, repeats, "rows_per_second"
            )
            identical = np.array_equal(ours.read(IDS[::16]), disk.read(IDS[::16]))
    return turns | {
        "first_epoch_rows_per_second": round(first),
        "uncached_rows_per_second": round(uncached),
        "requests_after_the_first_epoch": len(requests),
        "identical_rows": identical,
        "rows": len(IDS),
        "seconds_added_to_a_request": DELAY,
    }
