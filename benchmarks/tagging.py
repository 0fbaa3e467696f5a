"""The contest that `tag` and `ensemble` share.

A side's rate is that of a long job: it leaves out start-up and the first batches, which are the warm-up.
A peer that decodes ahead while its model loads keeps that gain. The whole time is reported too.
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
    def __init__(self, folder: Path, members: int, images: int, tolerance: float = 1e-4) -> None:
        self.inputs, self.images, self.tolerance = Inputs(folder), images, tolerance
        self.weights = draw_taggers(folder, members, self.inputs.pixels(_CHECKED, SIZE))
        self.whole: dict[str, list[float]] = {}
        self.differences: dict[str, float] = {}

    def _times(self, side: str, choices: list[Settings], images: int, members: int) -> list[list[float]]:
        weights, scores = self.weights[:members], self.inputs.folder / "scores.npy"
        order = {"side": side, "choices": choices, "weights": weights, "scores": scores}
        paths = os.pathsep.join([str(DAFT), os.environ.get("PYTHONPATH", ".")])
        quiet = {"PYTHONPATH": paths, "DO_NOT_TRACK": "true", "DAFT_PROGRESS_BAR": "0"}
        order["data"] = self.inputs.corpus(FEW | {"test": images})
        times: list[list[float]] = apart("tag_sides", order, **(quiet if side == "daft" else {}))

        resample = _FILTERS.get(side, Image.Resampling.BICUBIC)
        pixels = [resized(str(each.file), resample) for each in self.inputs.first(_CHECKED)]
        plain = Eager(str(weights[-1]), CORES)(pixels).numpy()
        self.differences[side] = difference = float(np.abs(np.load(scores)[:_CHECKED] - plain).mean())
        if not difference <= _TOLERANCES.get(side, self.tolerance):
            raise AssertionError(f"The scores of {side} differ from plain PyTorch's by {difference:.1e}.")
        return times

    def tuned(self, side: str, choices: list[Settings], images: int) -> Settings:
        """The settings with the best rate, for one member."""
        return choices[int(np.argmin([steady for _, steady in self._times(side, choices, images, 1)]))]

    def rate(self, side: str, settings: Settings) -> float:
        ((whole, steady),) = self._times(side, [settings], self.images, len(self.weights))
        self.whole.setdefault(side, []).append(whole)
        return 1 / steady

    def result(self, own: tuple[str, Settings], peer: tuple[str, Settings], repeats: int) -> dict[str, Any]:
        sides = {"raycap": lambda: self.rate(*own), "peer": lambda: self.rate(*peer)}
        result = in_turns(sides, repeats, "images_per_second")
        whole = {side: round(statistics.median(each), 1) for side, each in self.whole.items()}
        return result | {
            "ratio_with_start_up": round(whole[peer[0]] / whole[own[0]], 2),
            "images": self.images,
            "seconds_with_start_up": whole,
            "peer": {"name": peer[0], **peer[1]},
            "mean_difference_from_plain_scores": self.differences,
            "inputs": SOURCE,
            "model": f"{len(self.weights)} x {BACKBONE}, random weights",
        }
