"""The contest that `tag` and `ensemble` share.

A side's rate is that of a long job: the images that a large pass has over a small one, divided by the time
that it takes over it. So whatever is done for each image counts, and start-up is reported apart.
"""

import os
import statistics
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.inputs import SOURCE, Inputs
from benchmarks.machine import CORES
from benchmarks.tag_sides import Eager, resized
from benchmarks.taggers import BACKBONE, FEW, SIZE, draw_taggers
from benchmarks.timing import apart, in_turns

SMALL = 256
DAFT = Path(__file__).parent.parent / "build" / "daft"
"""Daft needs an older pyarrow than raycap is tested with, so `make build/daft` installs it apart."""
_CHECKED = 16
# Ray Data and Daft resize with a linear filter, and Daft has a JPEG decoder of its own.
_FILTERS = {"ray_data": Image.Resampling.BILINEAR, "daft": Image.Resampling.BILINEAR}
_TOLERANCES = {"daft": 0.05}

Settings = dict[str, Any]

LOADER = [
    *({"batch": batch, "workers": CORES, "threads": 0} for batch in (2, 4, 8)),
    *({"batch": batch, "workers": workers, "threads": CORES} for batch in (4, 8, 16) for workers in (0, 1)),
]
POOLS = [
    *({"batch": batch, "workers": CORES, "threads": 1} for batch in (4, 8)),
    {"batch": 8, "workers": 1, "threads": CORES},
]


class Contest:
    def __init__(self, folder: Path, members: int, large: int, tolerance: float = 1e-4) -> None:
        self.inputs, self.large, self.tolerance = Inputs(folder), large, tolerance
        self.weights = draw_taggers(folder, members, self.inputs.pixels(_CHECKED, SIZE))
        self.start_ups: dict[str, list[float]] = {}
        self.differences: dict[str, float] = {}

    def _seconds(
        self, side: str, passes: list[tuple[int, Settings]], members: int | None = None
    ) -> list[float]:
        weights, scores = self.weights[:members], self.inputs.folder / "scores.npy"
        corpora = [(self.inputs.corpus(FEW | {"test": count}), settings) for count, settings in passes]
        paths = os.pathsep.join([str(DAFT), os.environ.get("PYTHONPATH", ".")])
        variables = (
            {"PYTHONPATH": paths, "DO_NOT_TRACK": "true", "DAFT_PROGRESS_BAR": "0"} if side == "daft" else {}
        )
        order = {"side": side, "passes": corpora, "weights": weights, "scores": scores}
        seconds: list[float] = apart("tag_sides", order, **variables)

        resample = _FILTERS.get(side, Image.Resampling.BICUBIC)
        pixels = [resized(str(each.file), resample) for each in self.inputs.first(_CHECKED)]
        plain = Eager(str(weights[-1]), CORES)(pixels).numpy()
        self.differences[side] = difference = float(np.abs(np.load(scores)[:_CHECKED] - plain).mean())
        if not difference <= _TOLERANCES.get(side, self.tolerance):
            raise AssertionError(f"The scores of {side} differ from plain PyTorch's by {difference:.1e}.")
        return seconds

    def tuned(self, side: str, choices: list[Settings], images: int = SMALL) -> Settings:
        """The settings with the best rate, for one member."""
        seconds = self._seconds(side, [(count, each) for each in choices for count in (_CHECKED, images)], 1)
        return choices[int(np.argmin(np.subtract(seconds[1::2], seconds[::2])))]

    def rate(self, side: str, settings: Settings) -> float:
        small, large = self._seconds(side, [(SMALL, settings), (self.large, settings)])
        rate = (self.large - SMALL) / (large - small)
        self.start_ups.setdefault(side, []).append(small - SMALL / rate)
        return rate

    def result(self, own: tuple[str, Settings], peer: tuple[str, Settings], repeats: int) -> dict[str, Any]:
        sides = {"raycap": lambda: self.rate(*own), "peer": lambda: self.rate(*peer)}
        result = in_turns(sides, repeats, "images_per_second")
        start_ups = {side: round(statistics.median(each), 1) for side, each in self.start_ups.items()}
        ours, theirs = (
            start_ups[side] + self.large / result["images_per_second"][name]
            for name, (side, _) in (("raycap", own), ("peer", peer))
        )
        return result | {
            "ratio_with_start_up": round(theirs / ours, 2),
            "images": self.large,
            "start_up_seconds": start_ups,
            "peer": {"name": peer[0], **peer[1]},
            "mean_difference_from_plain_scores": self.differences,
            "inputs": SOURCE,
            "model": f"{len(self.weights)} x {BACKBONE}, random weights",
        }
