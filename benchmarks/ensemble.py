"""One job with eight taggers, against a DataLoader loop over the JPEG files for each."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.machine import CORES
from benchmarks.tagging import LOADER, SMALL, Contest

MEMBERS = 8
IMAGES_A_CORE = 384
REPEATS = 3


def measure() -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        contest = Contest(Path(folder), MEMBERS, SMALL + IMAGES_A_CORE * CORES)
        return contest.result(("raycap", {}), ("dataloader", contest.tuned("dataloader", LOADER)), REPEATS)
