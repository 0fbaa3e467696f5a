"""`raycap predict` with one tagger, against a script with a process for each core. Then images are added.

Under `against`, `int8` is raycap with `precision: int8` over the script in fp32.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.common.machine import CORES
from benchmarks.common.timing import compared
from benchmarks.tagging import tag_on_a_gpu
from benchmarks.tagging.races import Contest, concepts_in
from raycap.models.devices import Device

IMAGES_A_CORE = 4096


def measure(repeats: int, device: Device | None = None) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        if device is not None:
            return tag_on_a_gpu.compare(Path(folder), repeats)
        contest = Contest(Path(folder), 1, IMAGES_A_CORE * CORES)
        others = {
            "peer": contest.peer("peer", "script"),
            "int8": contest.own("int8", contest.finished("int8")),
        }
        result = contest.result(others, repeats)
        result["against"] = {"int8": compared(result["repeats"]["int8"], result["repeats"]["peer"])}
        whole = contest.images / result["images_per_second"]["raycap"]
        return result | {"with_one_percent_more": _grown(contest, whole)}


def _grown(contest: Contest, whole: float) -> dict[str, Any]:
    """Each new image is a copy of its neighbour, whose concepts it must get."""
    before = concepts_in(contest.submissions["raycap"])
    added = {f"{key}_2": key for key in list(before)[50::100]}
    for key, twin in added.items():
        (contest.files / f"{key}.jpg").write_bytes((contest.files / f"{twin}.jpg").read_bytes())
    seconds = contest.predict(contest.run, contest.folder / "raycap")
    if concepts_in(contest.submissions["raycap"]) != before | {
        key: before[twin] for key, twin in added.items()
    }:
        raise AssertionError("The rows differ from those of a fresh run.")
    return {
        "images": len(added),
        "seconds": round(seconds, 1),
        "share_of_the_time": round(seconds / whole, 3),
    }
