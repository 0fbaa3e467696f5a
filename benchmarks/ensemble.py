"""One job with eight taggers, against a DataLoader loop over the JPEG files for each."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.machine import CORES
from benchmarks.tagging import LOADER, Contest

MEMBERS = 8
IMAGES_A_CORE = 256
REPEATS = 3


def measure(repeats: int = REPEATS) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        contest = Contest(Path(folder), MEMBERS, IMAGES_A_CORE * CORES)
        peer = contest.tuned("dataloader", LOADER, 64 * CORES)
        return contest.result(("raycap", {"shard_size": 32}), ("dataloader", peer), repeats)
