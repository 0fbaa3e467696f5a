"""The final fit: a finished run's job again, on all its labelled images and with all its choices fixed.

Per-concept thresholds are carried over by name, and a concept that only the added images bring gets their
median. Calibration curves are carried over too. `split` steps, the sweep and the steps that no submission
needs are dropped. A user's step that learns from valid or dev alone is refused, and so is a step that kept
its starting model.
"""

import json
from collections.abc import Mapping
from statistics import median
from typing import Any

from raycap.api.pinning import pin
from raycap.api.predict import record_of
from raycap.api.run import run as run_job
from raycap.api.unrolled import Unrolled
from raycap.errors import InputError
from raycap.files import Place
from raycap.job.graph import build_graph
from raycap.job.spec.schema import validate
from raycap.job.workspace import store_of
from raycap.plugins.loading import read_anew
from raycap.steps.concepts.calibrate import Calibrate
from raycap.steps.concepts.threshold import Threshold
from raycap.steps.core.contract import Node
from raycap.steps.core.learner import Learner
from raycap.steps.core.training import TrainingStep
from raycap.steps.refiners.synthesize import Synthesize
from raycap.steps.refiners.train_rewriter import TrainRewriter
from raycap.steps.retrieval.pool import Retriever
from raycap.store.folder import Folder
from raycap.store.results import Result
from raycap.training.history import History
from raycap.training.settings import HISTORY, WEIGHTS

_SEARCH = ("search", "grid_step", "folds", "tune_on", "sensitivity")


def refit(
    run: Place,
    *,
    out: Place | None = None,
    data: Place | None = None,
    store: Place | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Train the submitted steps of a run, or of a sweep's winner, again on train and valid together.

    Returns what `run` returns. By default, `out` is the run's folder with `-final` added.
    """
    job, finished = final_job(run), Folder(run).address
    if Folder(out := out or f"{finished}-final").address == finished:
        raise InputError(
            "The final fit would overwrite the run whose choices it takes. Choose another --out."
        )
    return run_job(
        job,
        data=data,
        out=out,
        store=store,
        overrides=overrides,
        address=address,
        dry_run=dry_run,
        progress=progress,
    )


def final_job(run: Place) -> dict[str, Any]:
    """An ordinary job, in which each epoch and threshold that the run chose is a setting."""
    record = record_of(folder := Folder(run))
    if (document := record["job"]).get("train_on") == "all" or record.get("exported"):
        raise InputError(f"{folder.address} is a final fit or an export. Give the run that it came from.")
    read_anew()
    graph = build_graph(validate(document), scored=False)
    if not graph.submitted:
        raise InputError(f"The job of {folder.address} has no step that yields concepts or captions.")
    needed = {each for node in graph.submitted.values() for each in node.lineage()}
    pin(folder, record, nodes := [node for node in graph.nodes.values() if node in needed])
    unrolled, steps = Unrolled(document["steps"], nodes), {}
    for node in (each for each in nodes if each.step.yields != "split"):
        for split, name in record["steps"][node.name]["rows"].items():
            node.rows[split] = Result(f"{store_of(folder, document).address}/{name}")
        steps[unrolled.names[node]] = _settled(node, unrolled.steps[unrolled.names[node]])
    submit = {task: unrolled.names[node] for task, node in graph.submitted.items()}
    kept = {field: value for field, value in document.items() if field not in ("sweep", "swept")}
    scored = [split for split in document.get("score_on", ["test"]) if split == "test"]
    return kept | {"train_on": "all", "score_on": scored, "steps": steps, "submit": submit}


def _settled(node: Node, written: Mapping[str, Any]) -> dict[str, Any]:
    # Each of these says which labelled images to take, and now the train split has them all.
    choosing = {"split": Learner, "pool": Retriever, "neighbour_splits": Synthesize}
    step = {
        field: each for field, each in written.items() if not isinstance(node.step, choosing.get(field, ()))
    }
    if isinstance(node.step, Threshold) and node.step.fits:
        return {field: value for field, value in step.items() if field not in _SEARCH} | _thresholds(node)
    if isinstance(node.step, Calibrate) and node.step.fits:
        return {"use": step["use"], "scores": step["scores"], "curves": node.fit.facts["curves"]}
    if isinstance(node.step, TrainRewriter) and (node.step.held_out or node.step.weights):
        # It learns from the drafts of images that the captioner has not seen, and none are left.
        step |= {"held_out": False, "weights": f"{node.fit.address}/{WEIGHTS}"}
        return step | {"train": {"patience": None, "keep": "last", "schedule": "constant"}}
    if isinstance(node.step, TrainingStep):
        step["train"] = step.get("train", {}) | _epochs(node, node.step)
    return step


def _thresholds(node: Node) -> dict[str, Any]:
    if not isinstance(found := node.fit.facts["threshold"], list):
        return {"value": found}
    scores = node.input("scores")
    # By name, because the further images bring further concepts, which move the columns.
    usual, cuis = median(found), scores.vocabulary(node.step.fit_splits()[0])
    own = {cui: each for cui, each in zip(cuis, found, strict=True) if each != usual}
    return {"value": usual, "per_concept": own}


def _epochs(node: Node, step: TrainingStep) -> dict[str, Any]:
    """The kept epoch is the last, and each epoch has the learning rate that it had."""
    history, was = History(**json.loads(node.fit.read(HISTORY))), step.train
    if not (last := history.kept_epoch(was)):
        raise InputError(f"{node.name} kept the model that it started from. Take it out of the job first.")
    train: dict[str, Any] = {"stop_after": last, "patience": None, "keep": "last"}
    if was.schedule == "plateau":
        train |= {"schedule": "constant", "drops": [epoch for epoch in history.drops(was) if epoch < last]}
    if "split" in node.inputs:
        # Members that differed only in their draw of the images would now be copies of one another.
        train["seed"] = was.seed + getattr(node.input("split").step, "seed", 0)
    return train
