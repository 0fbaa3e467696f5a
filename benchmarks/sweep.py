"""An ensemble sweep in blocks, against one Tune trial for each configuration on reused actors."""

import os
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
from pyarrow import parquet

import raycap
from benchmarks.scores import CONCEPTS, IMAGES, synthetic_scores
from benchmarks.timing import timed
from raycap.corpus.layouts.discover import open_corpus
from raycap.engine.cluster.runtime import embedded_ray
from raycap.job.fingerprints import Fingerprints
from raycap.job.spec.schema import Sweep
from raycap.store.digests import Digests
from raycap.store.folder import Folder
from raycap.sweeping.experiment import experiment_of

MEMBERS = 8
CONFIGURATIONS = 10_000
PEER_TRIALS = 500
WARM_UP = 100
THRESHOLDS = [0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6]
SWEEP = {
    "space": {
        **{f"member{index}.value": THRESHOLDS for index in range(MEMBERS)},
        **{f"ensemble.weights.member{index}": [0, 1, 2] for index in range(1, MEMBERS)},
        "ensemble.level": {"integer": [1, MEMBERS]},
    },
    "maximize": "ensemble.f1",
    "search": "random",
    "trials": CONFIGURATIONS,
}


class PlainLoop:
    """The same search with sets of flat indices, sharing no code with raycap."""

    def __init__(self, gold: np.ndarray) -> None:
        self.gold, self.sizes = gold.ravel(), gold.sum(1)
        self.chosen: list[dict[float, np.ndarray]] = []

    def add(self, scores: np.ndarray) -> None:
        self.chosen.append({cut: np.flatnonzero(scores >= np.float32(cut)) for cut in THRESHOLDS})

    def scores(self, configurations: list[dict[str, Any]]) -> list[float]:
        cells = np.unique(np.concatenate([member[THRESHOLDS[0]] for member in self.chosen]))
        masks = [{cut: np.isin(cells, each) for cut, each in member.items()} for member in self.chosen]
        images, correct, found = cells // CONCEPTS, self.gold[cells], []
        for values in configurations:
            votes = sum(
                mask[values[f"member{index}.value"]]
                * np.int8(values.get(f"ensemble.weights.member{index}", 1))
                for index, mask in enumerate(masks)
            )
            elected = votes >= values["ensemble.level"]
            hits = np.bincount(images[elected & correct], minlength=IMAGES)
            total = np.bincount(images[elected], minlength=IMAGES) + self.sizes
            found.append(float(np.where(total, 2 * hits / np.maximum(total, 1), 1).mean()))
        return found


def write_job(folder: Path) -> tuple[dict[str, Any], PlainLoop]:
    gold, members = synthetic_scores(MEMBERS)
    ids, cuis = (
        np.array([f"image{row}" for row in range(IMAGES)]),
        np.array([f"C{n:07}" for n in range(CONCEPTS)]),
    )
    rows = (f"{key},{';'.join(cuis[row])}\n" for key, row in zip(ids, gold, strict=True))
    (folder / "valid_concepts.csv").write_text("ID,CUIs\n" + "".join(rows))
    steps: dict[str, Any] = {}
    loop = PlainLoop(gold)
    for index, scores in enumerate(members):
        np.savez(folder / f"{index}.npz", ids=ids, cuis=cuis, scores=scores)
        loop.add(scores)
        steps[f"scores{index}"] = {"use": "import_scores", "files": [str(folder / f"{index}.npz")]}
        steps[f"member{index}"] = {"use": "threshold", "scores": f"scores{index}", "value": 0.4}
    steps["ensemble"] = {"use": "vote", "of": [f"member{index}" for index in range(MEMBERS)], "level": 3}
    return {"data": str(folder), "shard_size": 1024, "steps": steps}, loop


def one_trial_apiece(board: Any, configurations: list[dict[str, Any]], folder: Path) -> float:
    """The seconds from one trial's end to the next, once warm. It has raycap's own fast scoring."""
    from ray import tune

    def trial(config: dict[str, int], board: Any) -> None:
        tune.report({"f1": board.score(configurations[config["number"]]), "ended": time.time()})

    with mock.patch.dict(os.environ, TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1"):
        results = tune.Tuner(
            tune.with_parameters(trial, board=board),
            param_space={"number": tune.grid_search(list(range(len(configurations))))},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=str(folder), verbose=0),
        ).fit()
    if results.errors:
        raise results.errors[0]
    ended = sorted(result.metrics["ended"] for result in results)[WARM_UP:]
    return float(ended[-1] - ended[0]) / (len(ended) - 1)


def measure() -> dict[str, Any]:
    with TemporaryDirectory() as scratch, embedded_ray():
        folder = Path(scratch)
        job, loop = write_job(folder)
        raycap.run(job, out=folder / "run", progress=False)
        seconds, outcome = timed(raycap.sweep, job | {"sweep": SWEEP}, out=folder / "run", progress=False)
        rows = sorted(
            parquet.read_table(outcome["sweep"]["results"]).to_pylist(), key=lambda row: row["trial"]
        )
        configurations = [{path: row[path] for path in outcome["sweep"]["best"][0]["values"]} for row in rows]

        store = Folder(folder / "run/steps")
        prints = Fingerprints(open_corpus(folder), Digests(store))
        experiment = experiment_of(job, Sweep.model_validate(SWEEP), prints, store)
        board = experiment.board(experiment.whole_plan())
        peer = one_trial_apiece(board, configurations[:PEER_TRIALS], folder)
    plain = loop.scores(configurations)
    return {
        "ratio": round(peer / (seconds / CONFIGURATIONS), 1),
        "raycap_seconds": round(seconds, 1),
        "raycap_ms_per_configuration": round(1000 * seconds / CONFIGURATIONS, 2),
        "peer_ms_per_configuration": round(1000 * peer, 1),
        "same_winner_as_plain_loop": configurations[int(np.argmax(plain))]
        == outcome["sweep"]["best"][0]["values"],
        "largest_difference": float(np.abs(np.array(plain) - [row["score"] for row in rows]).max()),
        "configurations": CONFIGURATIONS,
        "members": MEMBERS,
        "shape": [IMAGES, CONCEPTS],
    }
