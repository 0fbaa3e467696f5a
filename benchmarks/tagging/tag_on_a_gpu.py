"""`raycap predict` against PyTorch scripts with the same weights: whole commands, start-up included.

On JPEG files the peer decodes with nvJPEG, and a DataLoader with Pillow stands under `against`. On PNG files
that DataLoader is the peer. A steady rate leaves out the first and the last tenth of a command's images.
"""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.common.taggers import BACKBONE
from benchmarks.common.timing import lowest_of, medians, python
from benchmarks.tagging.races import Contest

IMAGES = 131_072
BATCH = 256
"""The scripts'."""


class Race(Contest):
    def __init__(self, folder: Path, images: int, device: str, batch: int) -> None:
        super().__init__(folder, 1, images)
        self.device, self.batch, self.run = device, batch, self.finished("auto")
        self.steady: dict[str, list[float]] = defaultdict(list)

    def predict(self, run: Path, out: Path) -> float:
        seconds, _ = python("-m", "raycap", "predict", run, self.files, "--out", out, "--device", self.device)
        self._note("raycap", [each.stat().st_mtime for each in out.glob("steps/threshold-rows-*/*.parquet")])
        return seconds

    def peer(self, name: str, side: str) -> Callable[[], float]:
        self.submissions[name] = out = self.folder / f"{name}.csv"
        order = {"side": side, "folder": self.files, "batch": self.batch, "device": self.device, "out": out}
        order |= {"backbone": BACKBONE, "weights": self.weights[0]}

        def rate() -> float:
            seconds, printed = python("-m", "benchmarks.peers.torch_taggers", json.dumps(order, default=str))
            self._note(name, json.loads(printed.splitlines()[-1]))
            return self.images / seconds

        return rate

    def _note(self, name: str, times: Sequence[float]) -> None:
        """At each of these times, an equal share of the images was done."""
        middle = sorted(times)[len(times) // 10 : len(times) - len(times) // 10]
        if len(set(middle)) > 1:
            done = self.images * (len(middle) - 1) / len(times)
            self.steady[name].append(round(done / (middle[-1] - middle[0])))

    def against(self, sides: Mapping[str, str], repeats: int) -> dict[str, Any]:
        self.steady.clear()
        result = self.result({name: self.peer(name, side) for name, side in sides.items()}, repeats)
        return result | {"peer": sides["peer"], "steady_images_per_second": medians(self.steady)}

    def turn_to_png(self) -> None:
        """The same pictures, which repeat as hard links as the JPEG files do."""
        for each in self.inputs.examples:
            Image.open(each.file).save(each.file.with_suffix(".png"))
        jpegs, self.files = sorted(self.files.iterdir()), self.folder / "png"
        self.files.mkdir()
        for jpeg, each in zip(jpegs, self.inputs.first(self.images), strict=True):
            os.link(each.file.with_suffix(".png"), self.files / f"{jpeg.stem}.png")


def compare(
    folder: Path, repeats: int, images: int = IMAGES, device: str = "cuda", batch: int = BATCH
) -> dict[str, Any]:
    race = Race(folder, images, device, batch)
    jpeg = race.against({"peer": "nvjpeg", "dataloader": "dataloader"}, repeats)
    race.turn_to_png()
    return lowest_of({"jpeg": jpeg, "png": race.against({"peer": "dataloader"}, repeats)})
