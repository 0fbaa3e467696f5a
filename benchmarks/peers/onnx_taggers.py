"""The peers of `tag`, `tag-engines` and `ensemble`: JPEG files to a submission, with ONNX Runtime.

Each decodes an image once for all members, and runs one image at a time on one thread, as is fastest.
They share no code with raycap, except that Ray is started by raycap's quiet runtime.
"""

import csv
import json
import os
import sys
from collections.abc import Iterable
from functools import cache, partial
from multiprocessing import Pool
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

SIZE = 224
CORES = len(os.sched_getaffinity(0))
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

Graphs = tuple[str, ...]


@cache
def _session(graph: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


def concepts(graphs: Graphs, pixels: np.ndarray) -> str:
    logits = np.concatenate([_session(each).run(None, {"pixels": pixels[None]})[0] for each in graphs])
    scores = (0.5 + 0.5 * np.tanh(logits / 2)).mean(0)
    return ";".join(f"C{column:07}" for column in np.flatnonzero(scores >= 0.5))


def resized(file: str) -> np.ndarray:
    with Image.open(file) as image:
        return np.asarray(image.resize((SIZE, SIZE), Image.Resampling.BICUBIC).convert("RGB"))


def _tagged(graphs: Graphs, file: str) -> tuple[str, str]:
    return file, concepts(graphs, resized(file))


def script(folder: str, graphs: Graphs) -> Iterable[tuple[str, str]]:
    with Pool(CORES) as pool:
        return pool.map(partial(_tagged, graphs), [each.path for each in os.scandir(folder)], 16)


def ray_data(folder: str, graphs: Graphs) -> Iterable[tuple[str, str]]:
    from raycap.engine.cluster.runtime import embedded_ray

    class Tagging:
        def __call__(self, rows: dict[str, Any]) -> dict[str, Any]:
            from benchmarks.peers import onnx_taggers

            return {
                "path": rows["path"],
                "cuis": [onnx_taggers.concepts(graphs, each) for each in rows["image"]],
            }

    with embedded_ray(CORES):
        import ray

        ray.data.DataContext.get_current().enable_progress_bars = False
        images = ray.data.read_images(folder, size=(SIZE, SIZE), mode="RGB", include_paths=True)
        pool = ray.data.ActorPoolStrategy(size=CORES)
        # Actors that reserved every CPU would leave none for reading.
        rows = images.map_batches(Tagging, batch_size=32, compute=pool, num_cpus=0.5).take_all()
    return [(row["path"], row["cuis"]) for row in rows]


def daft(folder: str, graphs: Graphs) -> Iterable[tuple[str, str]]:
    import daft
    from daft import functions

    @daft.cls(max_concurrency=CORES)
    class Tagging:
        @daft.method.batch(return_dtype=daft.DataType.string(), batch_size=32)
        def cuis(self, images: Any) -> Any:
            return [concepts(graphs, each) for each in images.to_pylist()]

    decoded = functions.decode_image(functions.download(daft.col("path")), mode="RGB")
    cuis = Tagging().cuis(functions.resize(decoded, SIZE, SIZE)).alias("cuis")
    table = (
        daft.from_pydict({"path": [each.path for each in os.scandir(folder)]})
        .select("path", cuis)
        .to_pydict()
    )
    return zip(table["path"], table["cuis"], strict=True)


def main(side: str, folder: str, graphs: list[str], out: str) -> None:
    rows = {"script": script, "ray_data": ray_data, "daft": daft}[side](folder, tuple(graphs))
    with open(out, "w", newline="") as file:
        csv.writer(file).writerows([("ID", "CUIs"), *sorted((Path(path).stem, cuis) for path, cuis in rows)])


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
