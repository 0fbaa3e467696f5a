"""A tagging job from JPEG files, against the fastest of a DataLoader loop, stock Ray Data and Daft."""

from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.machine import CORES
from benchmarks.tagging import DAFT, LOADER, POOLS, Contest
from raycap.models.devices import Device

IMAGES_A_CORE = 1024
REPEATS = 3


def measure(device: Device | None = None, repeats: int = REPEATS) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        return _on_cpus(Path(folder), repeats) if device is None else _on_a_gpu(Path(folder), repeats)


def _on_cpus(folder: Path, repeats: int) -> dict[str, Any]:
    contest = Contest(folder, 1, IMAGES_A_CORE * CORES)
    daft = [each.version for each in distributions(name="daft", path=[str(DAFT)])]
    choices = {"dataloader": LOADER, "ray_data": POOLS} | ({"daft": POOLS} if daft else {})
    settings = {side: contest.tuned(side, each, 128 * CORES) for side, each in choices.items()}
    rates = {side: round(contest.rate(side, each), 1) for side, each in settings.items()}
    fastest = max(rates, key=rates.__getitem__)
    return contest.result(("raycap", {"shard_size": 128}), (fastest, settings[fastest]), repeats) | {
        "peers": {side: {"images_per_second": rates[side], **settings[side]} for side in rates},
        "daft": daft[0] if daft else "left out: `make build/daft` installs it",
    }


def _on_a_gpu(folder: Path, repeats: int) -> dict[str, Any]:
    contest = Contest(folder, 1, 2 * IMAGES_A_CORE * CORES, tolerance=0.05)
    shared = {"workers": CORES - 1, "device": "cuda"}
    choices = [shared | {"batch": batch, "threads": 1} for batch in (128, 256, 512)]
    peer = contest.tuned("dataloader", choices, contest.images // 2)
    return contest.result(("raycap_methods", shared | {"batch": 128}), ("dataloader", peer), repeats)
