"""A loaded run's call on one image file, against Pillow and ONNX Runtime on the exported graph.

`model_alone` is that graph on pixels that are ready. Every side has one thread.
"""

import os
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

import raycap
from benchmarks.common.inputs import SOURCE
from benchmarks.common.taggers import BACKBONE, SIZE
from benchmarks.common.timing import TURNS, in_turns, timed
from benchmarks.tagging.races import Contest
from raycap.corpus.submissions import MAX_CONCEPTS

CALLS = 128


def measure(repeats: int = TURNS) -> dict[str, Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    with TemporaryDirectory() as folder:
        contest = Contest(Path(folder), 1, CALLS)
        files, model = sorted(contest.files.iterdir()), raycap.load(contest.run, device="cpu", threads=1)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(contest.graphs[0], options)

        def pixels(file: Path) -> np.ndarray:
            image = Image.open(file).resize((SIZE, SIZE), Image.Resampling.BICUBIC)
            return np.asarray(image.convert("RGB"))

        def chosen(image: np.ndarray) -> np.ndarray:
            return np.flatnonzero(session.run(None, {"pixels": image[None]})[0][0] >= 0)

        def side(call: Callable[[Any], Any], given: list[Any]) -> Callable[[], float]:
            call(given[0])
            return lambda: CALLS / timed(list, map(call, given))[0]

        ready = list(map(pixels, files))
        for file, image in zip(files[:16], ready, strict=False):
            own, theirs = {int(cui[1:]) for cui in model.predict([file])[0].concepts}, set(chosen(image))
            if not own <= theirs or len(own) != min(len(theirs), MAX_CONCEPTS):
                raise AssertionError(f"The sides give {file.name} different concepts: {own} and {theirs}.")
        sides = {
            "raycap": side(lambda file: model.predict([file]), files),
            "peer": side(lambda file: chosen(pixels(file)), files),
            "model_alone": side(chosen, ready),
        }
        result = in_turns(sides, repeats, "calls_per_second")
    return result | {"inputs": SOURCE, "model": f"{BACKBONE}, random weights"}
