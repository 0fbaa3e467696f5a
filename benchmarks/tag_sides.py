"""Ways from a folder of JPEG files to stored concept scores. `tagging.py` runs each in a process of its own.

A peer takes the files, one tagger's weights and its settings, and returns the scores in the files' order.
"""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.machine import CORES
from benchmarks.taggers import SIZE, store_taggers, tagger, tagging_job
from benchmarks.timing import timed


def _log_of(weights: str) -> Path:
    return Path(f"{weights}.log")


def _noted(scores: Any, log: Path) -> Any:
    """Notes when a batch was done, from whichever process."""
    with log.open("a") as file:
        print(time.time(), len(scores), file=file)
    return scores


def _steady_seconds(done: Iterable[Sequence[float]], warm_up: int) -> float:
    """For each image, once the first `warm_up` of these moments, each with its images, have passed."""
    (began, _), *later = sorted(map(tuple, done))[warm_up - 1 :]
    return (later[-1][0] - began) / sum(images for _, images in later)


class Eager:
    """The tagger as plain PyTorch runs it best: channels-last, in inference mode, and in bf16 on a GPU."""

    def __init__(self, weights: str, threads: int, device: str = "cpu") -> None:
        import torch

        torch.set_num_threads(threads)
        torch.backends.cudnn.benchmark = True
        model: Any = tagger(weights).to(device, torch.bfloat16 if device == "cuda" else torch.float32)
        self.model, self.device = model.to(memory_format=torch.channels_last), device
        self.log = _log_of(weights)

    def __call__(self, pixels: Any) -> Any:
        import torch

        with torch.inference_mode():
            batch = pixels if torch.is_tensor(pixels) else torch.tensor(np.asarray(pixels))
            return _noted(self.model(batch.to(self.device, non_blocking=True)).float().sigmoid(), self.log)


def resized(file: str, resample: Image.Resampling = Image.Resampling.BICUBIC) -> np.ndarray:
    with Image.open(file) as image:
        return np.asarray(image.resize((SIZE, SIZE), resample).convert("RGB"))


def _loader(files: Sequence[str], read: Callable[[str], np.ndarray], then: Any, **options: Any) -> Any:
    from torch.utils.data import DataLoader

    return DataLoader(files, collate_fn=lambda names: then(np.stack([*map(read, names)])), **options)  # type: ignore[arg-type]


def dataloader(
    files: list[str], weights: str, batch: int, workers: int, threads: int, device: str = "cpu"
) -> np.ndarray:
    """With no `threads`, each of the loader's processes runs the model too, on one thread."""
    import torch

    model, pinned = Eager(weights, threads or 1, device), device == "cuda"
    then = torch.from_numpy if threads else model
    batches = _loader(files, resized, then, batch_size=batch, num_workers=workers, pin_memory=pinned)
    return torch.cat([*(map(model, batches) if threads else batches)]).cpu().numpy()


def ray_data(files: list[str], weights: str, batch: int, workers: int, threads: int) -> np.ndarray:
    import ray

    class Tagging:
        def __init__(self) -> None:
            self.model = Eager(weights, threads)

        def __call__(self, rows: dict[str, Any]) -> dict[str, Any]:
            return {"path": rows["path"], "scores": self.model(rows["image"]).numpy()}

    ray.data.DataContext.get_current().enable_progress_bars = False
    images = ray.data.read_images(
        str(Path(files[0]).parent), size=(SIZE, SIZE), mode="RGB", include_paths=True
    )
    pool = ray.data.ActorPoolStrategy(size=workers)
    # Actors that reserved every CPU would leave none for reading.
    rows = images.map_batches(Tagging, batch_size=batch, compute=pool, num_cpus=threads / 2).take_all()
    return np.stack([row["scores"] for row in sorted(rows, key=lambda row: row["path"])])


def daft(files: list[str], weights: str, batch: int, workers: int, threads: int) -> np.ndarray:
    import daft
    from daft import functions

    @daft.cls(max_concurrency=workers, use_process=workers > 1)
    class Tagging:
        def __init__(self) -> None:
            self.model = Eager(weights, threads)

        @daft.method.batch(return_dtype=daft.DataType.list(daft.DataType.float32()), batch_size=batch)
        def scores(self, images: Any) -> Any:
            return list(self.model(images.to_pylist()).numpy())

    decoded = functions.decode_image(functions.download(daft.col("path")), mode="RGB")
    scores = Tagging().scores(functions.resize(decoded, SIZE, SIZE)).alias("scores")
    table = daft.from_pydict({"path": files}).select("path", scores).to_arrow().sort_by("path")
    return np.asarray(table["scores"].combine_chunks().flatten()).reshape(len(files), -1)


def raycap_methods(files: list[str], weights: str, batch: int, workers: int, device: str) -> np.ndarray:
    """raycap's decoding and scorer as a GPU actor uses them, with processes in place of Ray's tasks."""
    import torch

    from raycap.concepts.taggers.multilabel import Scorer
    from raycap.corpus.images.decode import decode
    from raycap.models.devices import Device

    on_gpu = device == "cuda"
    scorer = Scorer(tagger(weights), Device.choose(on_gpu), batch if on_gpu else None)
    batches = _loader(
        files,
        lambda file: decode(Path(file).read_bytes(), SIZE),
        torch.from_numpy,
        batch_size=batch,
        num_workers=workers,
    )
    return np.concatenate([scorer.start(_noted(each, _log_of(weights)).numpy()) for each in batches])


Pass = tuple[float, float, np.ndarray]
"""The whole time, the steady time for each image, and the last member's scores."""


def _peer_pass(peer: Callable[..., np.ndarray], data: str, weights: list[str], out: str) -> Pass:
    whole = steady = 0.0
    for number, file in enumerate(weights):
        _log_of(file).unlink(missing_ok=True)
        seconds, scores = timed(peer, sorted(map(str, Path(data, "test").iterdir())), file)
        np.save(f"{out}/{number}", scores)
        done = np.loadtxt(_log_of(file)).tolist()
        whole, steady = whole + seconds, steady + _steady_seconds(done, max(2, len(done) // 8))
    return whole, steady, scores


def _job_pass(data: str, weights: list[str], out: str, shard_size: int) -> Pass:
    """Its steady time is that of listing and digesting the files, and of each step by its shards' times."""
    import raycap
    from raycap.store.folder import Folder
    from raycap.store.shards import Shard

    job, images = tagging_job(len(weights)) | {"shard_size": shard_size}, len([*Path(data, "test").iterdir()])
    store_taggers(job, data, out, weights)
    began, (whole, _) = time.time(), timed(raycap.run, job, data=data, out=out, progress=False)
    steady = (max(file.stat().st_mtime for file in Path(out, "steps", "digests").iterdir()) - began) / images
    steps = json.loads(Path(out, "run.json").read_text())["steps"].values()
    for result in (Path(out, "steps", step["rows"]["test"]) for step in steps if step["rows"]):
        done = [(file.stat().st_mtime, shard_size) for file in result.glob("*.safetensors")]
        steady += _steady_seconds(done, CORES)
    return whole, steady, Shard(Folder(result), 0, False).read().values


def main(side: str, data: str, choices: list[dict[str, Any]], weights: list[str], scores: str) -> Any:
    """The two times of a pass with each choice of settings. The last pass's first scores go to `scores`."""
    times = []
    with ExitStack() as stack:
        if side in ("raycap", "ray_data"):
            from raycap.engine.cluster.runtime import embedded_ray

            stack.enter_context(embedded_ray())
        for settings in choices:
            with TemporaryDirectory() as out:
                if side == "raycap":
                    whole, steady, found = _job_pass(data, weights, out, **settings)
                else:
                    whole, steady, found = _peer_pass(
                        partial(globals()[side], **settings), data, weights, out
                    )
            times.append((whole, steady))
    np.save(scores, found[:128])
    return times


if __name__ == "__main__":
    print(json.dumps(main(**json.loads(sys.argv[1]))))
