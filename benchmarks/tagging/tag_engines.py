"""`raycap predict` with one tagger, against stock Ray Data and Daft on the same ONNX graph.

Both peers resize bilinearly and raycap bicubically, so their concepts agree only in part.
"""

from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common.machine import CORES
from benchmarks.tagging.races import DAFT, Contest

IMAGES_A_CORE = 512


def measure(repeats: int) -> dict[str, Any]:
    """`peer` is Ray Data."""
    daft = [each.version for each in distributions(name="daft", path=[str(DAFT)])]
    with TemporaryDirectory() as folder:
        contest = Contest(Path(folder), 1, IMAGES_A_CORE * CORES)
        sides = {"peer": "ray_data"} | ({"daft": "daft"} if daft else {})
        result = contest.result({name: contest.peer(name, side) for name, side in sides.items()}, repeats)
    return result | {"daft": daft[0] if daft else "left out: `make build/daft` installs it"}
