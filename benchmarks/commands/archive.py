"""`search` and `duplicates` on archives of 100,000 and a million images, each in a process of its own.

`ratio` is the speed of a query among the million, over that of NumPy's exact search of vectors in memory.
No model runs: a small run of `embed` gets synthetic rows in place of its own. The vectors have SigLIP's
width, share a large mean and vary most in a few directions, as real ones do. They form no clusters, which
would make them easier to search. Each thumbnail is a crop of one of the inputs, under a smooth random field.
"""

import json
import shutil
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import raycap
from benchmarks.common.inputs import SOURCE, Inputs
from benchmarks.common.timing import apart
from raycap.retrieval.index import units_of
from raycap.retrieval.thumbnails import SIDE
from raycap.searching.embedded_run import EmbeddedRun
from raycap.store.results import Result
from raycap.store.shards import Rows, Shard

SIZES = (100_000, 1_000_000)
WIDTH, SHARD, QUERIES, MATCHES = 768, 128, 50, 10
_ROOM = 8


def _vectors(random: np.random.Generator, count: int) -> np.ndarray:
    """Two of them have a cosine of about 0.75."""
    variances = 1 / np.arange(1, WIDTH + 1, dtype=np.float32)
    spread = np.sqrt(variances / variances.sum() / 3)
    return random.standard_normal((count, WIDTH), np.float32) * spread + np.float32(WIDTH**-0.5)


def _queries() -> np.ndarray:
    """Those like images, and then those like texts, which are far from all images."""
    random = np.random.default_rng(1)
    return units_of(np.vstack([_vectors(random, QUERIES), random.standard_normal((QUERIES, WIDTH))]))[0]


def _thumbnails(random: np.random.Generator, pictures: np.ndarray, count: int) -> np.ndarray:
    """The last is a noisy copy of the first."""
    crops = np.lib.stride_tricks.sliding_window_view(pictures, (SIDE, SIDE), (1, 2))
    own = crops[random.integers(len(pictures), size=count), *random.integers(_ROOM + 1, size=(2, count))]
    waves = np.cos(np.pi * np.outer(np.arange(8), np.arange(SIDE) + 0.5) / SIDE, dtype=np.float32)
    own = 0.6 * own + 50 + 4 * waves.T @ random.standard_normal((count, 8, 8), np.float32) @ waves
    own[-1] = own[0] + random.normal(0, 0.7, (SIDE, SIDE))
    return own.clip(0, 255).astype(np.uint8)


def _fill(result: Result, count: int, draw: Callable[[int], np.ndarray]) -> Iterator[np.ndarray]:
    record = result.record() or {}
    shutil.rmtree(result.path)
    for number, start in enumerate(range(0, count, SHARD)):
        ids = [f"image{row}" for row in range(start, min(count, start + SHARD))]
        Shard(result, number, False).write(Rows(ids, values := draw(len(ids))))
        yield values
    result.commit(record["identity"], record["facts"], 0)


def _small_run(inputs: Inputs, out: Path) -> EmbeddedRun:
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = inputs.folder / "encoder"
    transformers.ViTModel(transformers.ViTConfig(image_size=16, **sizes)).save_pretrained(model)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(model)
    raycap.embed(inputs.examples[0].file, model=model, out=out, overrides={"device": "cpu"}, progress=False)
    return EmbeddedRun(out)


def _exact_search(drawn: Iterator[np.ndarray], count: int) -> tuple[list[set[int]], dict[str, float]]:
    """Each query's nearest rows, and the time for one query."""
    units, queries = np.empty((count, WIDTH), np.float32), _queries()
    for number, vectors in enumerate(drawn):
        units[number * SHARD :][:SHARD] = units_of(vectors)[0]
    nearest = [set(np.argpartition(-row, MATCHES)[:MATCHES].tolist()) for row in queries @ units.T]
    times = [_clocked(lambda: np.argpartition(units @ queries[0], -MATCHES))[0] for _ in range(5)]
    return nearest, _median(times)


def _at(run: EmbeddedRun, pictures: np.ndarray, count: int) -> dict[str, Any]:
    random = np.random.default_rng(0)
    nearest, exact = _exact_search(_fill(run.result(run.embeddings), count, partial(_vectors, random)), count)
    result = run.result(run.graph.nodes["thumbnails"])
    for _ in _fill(result, count, partial(_thumbnails, random, pictures)):
        pass
    indexing, search, copies = (
        apart("commands.archive", [work, run.folder.path]) for work in ("index", "search", "duplicates")
    )
    recalls = [
        len(own & set(found)) / MATCHES for own, found in zip(nearest, search.pop("rows"), strict=True)
    ]
    groups, starts = copies.pop("groups"), range(0, count, SHARD)
    planted = [[f"image{start}", f"image{min(count, start + SHARD) - 1}"] for start in starts]
    found = sum(map(set(map(tuple, groups)).__contains__, map(tuple, planted)))
    return {
        "first_search": indexing,
        "search": search,
        "recall": {"images": np.mean(recalls[:QUERIES]), "texts": np.mean(recalls[QUERIES:])},
        "exact_query": exact,
        "duplicates": copies | {"planted": len(planted), "found": found, "other_groups": len(groups) - found},
    }


def _clocked(work: Callable[[], Any]) -> tuple[dict[str, float], Any]:
    wall, cpu, answer = time.perf_counter(), time.process_time(), work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return {"seconds": round(wall, 4), "cpu_seconds": round(cpu, 4)}, answer


def _median(times: list[dict[str, float]]) -> dict[str, float]:
    return {key: statistics.median_low(each[key] for each in times) for key in times[0]}


def _work(name: str, run: str) -> dict[str, Any]:
    import psutil

    if name == "duplicates":
        times, outcome = _clocked(lambda: raycap.duplicates(run))
        figures = times | {"groups": outcome["groups"]}
    else:
        archive, queries = raycap.open_archive(run), _queries()
        figures = dict(_clocked(lambda: archive.search(vector=queries[0]))[0])
    if name == "search":
        asked = [_clocked(partial(archive.search, vector=each, count=MATCHES)) for each in queries]
        rows = [[int(each["id"].removeprefix("image")) for each in matches] for _, matches in asked]
        memory = psutil.Process().memory_info()
        # Its peak would count the pages of the vectors' file, which the system can drop.
        own = round((memory.rss - memory.shared) / 1e9, 2)
        return {
            "loading": figures,
            "query": _median([each for each, _ in asked]),
            "own_gb": own,
            "rows": rows,
        }
    # getrusage would give the parent's peak.
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    return figures | {"peak_gb": round(int(peak) * 1024 / 1e9, 2)}


def measure(sizes: tuple[int, ...] = SIZES) -> dict[str, Any]:
    with TemporaryDirectory() as scratch:
        inputs = Inputs(Path(scratch))
        run = _small_run(inputs, Path(scratch, "run"))
        pictures = np.asarray(inputs.pixels(len(inputs.examples), SIDE + _ROOM))[..., 0].astype(np.float32)
        rows = {}
        for count in sizes:
            rows[count] = _at(run, pictures, count)
            print(f"{count:,} images: {rows[count]}", file=sys.stderr)
    largest = rows[max(sizes)]
    exact, own = largest["exact_query"], largest["search"]["query"]
    return {
        "ratio": round(exact["seconds"] / own["seconds"], 1),
        "ratio_by_cpu_seconds": round(exact["cpu_seconds"] / own["cpu_seconds"], 1),
        "images": rows,
        "inputs": SOURCE,
    }


if __name__ == "__main__":
    print(json.dumps(_work(*json.loads(sys.argv[1]))))
