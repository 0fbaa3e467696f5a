"""`raycap predict` against peers on the same ONNX graphs: whole commands, from JPEG files to a submission."""

import csv
import json
import os
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import raycap
from benchmarks.common.inputs import SOURCE, Inputs
from benchmarks.common.taggers import BACKBONE, FEW, SIZE, draw_taggers, store_taggers, tagger, tagging_job
from benchmarks.common.timing import in_turns, python
from raycap.concepts.taggers.onnx_export import exported

DAFT = Path(__file__).parents[2] / "build" / "daft"
"""Daft needs an older pyarrow than raycap is tested with, so `make build/daft` installs it apart."""
_CALIBRATING = 16


class Contest:
    def __init__(self, folder: Path, members: int, images: int) -> None:
        self.folder, self.inputs, self.images = folder, Inputs(folder), images
        self.weights = draw_taggers(folder, members, self.inputs.pixels(_CALIBRATING, SIZE))
        self.files = self.inputs.corpus({"test": images}) / "test"
        self.submissions: dict[str, Path] = {}
        self.run = self.finished("fp32")
        self.graphs = [str(each.with_suffix(".onnx")) for each in self.weights]
        for weights, graph in zip(self.weights, self.graphs, strict=True):
            Path(graph).write_bytes(exported(tagger(weights), SIZE))

    def finished(self, precision: str) -> Path:
        """A run that has these taggers as if it had trained them."""
        job, out = tagging_job(len(self.weights)), self.folder / f"run-{precision}"
        job["steps"]["scores"]["precision"] = precision
        if len(self.weights) > 1:
            job["steps"]["mean"] = {"use": "blend", "of": ["scores"]}
        job["steps"]["concepts"] = {"use": "threshold", "scores": list(job["steps"])[-1], "value": 0.5}
        data = self.inputs.corpus(FEW | {"train": _CALIBRATING, "test": 2})
        store_taggers(job, data, out, self.weights)
        raycap.run(job, data=data, out=out, progress=False)
        return out

    def predict(self, run: Path, out: Path) -> float:
        return python("-m", "raycap", "predict", run, self.files, "--out", out, "--device", "cpu")[0]

    def own(self, name: str, run: Path) -> Callable[[], float]:
        def rate() -> float:
            shutil.rmtree(out := self.folder / name, ignore_errors=True)
            self.submissions[name] = out / "concepts/submission.csv"
            return self.images / self.predict(run, out)

        return rate

    def peer(self, name: str, side: str) -> Callable[[], float]:
        self.submissions[name] = out = self.folder / f"{name}.csv"
        order = json.dumps({"side": side, "folder": str(self.files), "graphs": self.graphs, "out": str(out)})
        paths = os.pathsep.join([str(DAFT), os.environ.get("PYTHONPATH", ".")])
        quiet = (
            {"PYTHONPATH": paths, "DO_NOT_TRACK": "true", "DAFT_PROGRESS_BAR": "0"} if side == "daft" else {}
        )
        return lambda: self.images / python("-m", "benchmarks.peers.onnx_taggers", order, **quiet)[0]

    def result(self, others: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, Any]:
        result = in_turns({"raycap": self.own("raycap", self.run), **others}, repeats, "images_per_second")
        written = sum(each.stat().st_size for each in (self.folder / "raycap").rglob("*") if each.is_file())
        own = concepts_in(self.submissions["raycap"])
        return result | {
            "images": self.images,
            "bytes_written_an_image": round(written / self.images),
            "f1_against_raycaps_concepts": {
                name: _f1(own, concepts_in(self.submissions[name])) for name in others
            },
            "inputs": SOURCE,
            "model": f"{len(self.weights)} x {BACKBONE}, random weights",
        }


def concepts_in(submission: Path) -> dict[str, set[str]]:
    with submission.open(newline="") as file:
        return {key: set(cuis.split(";")) for key, cuis in list(csv.reader(file))[1:]}


def _f1(ours: Mapping[str, set[str]], theirs: Mapping[str, set[str]]) -> float:
    return round(
        float(
            np.mean(
                [2 * len(each & theirs[key]) / (len(each) + len(theirs[key])) for key, each in ours.items()]
            )
        ),
        4,
    )
