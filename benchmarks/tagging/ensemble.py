"""`raycap predict` with eight taggers, against a script that decodes each image once for all of them."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common.machine import CORES
from benchmarks.tagging.races import Contest

MEMBERS = 8
IMAGES_A_CORE = 256


def measure(repeats: int) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        contest = Contest(Path(folder), MEMBERS, IMAGES_A_CORE * CORES)
        return contest.result({"peer": contest.peer("peer", "script")}, repeats)
