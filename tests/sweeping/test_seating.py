"""Trials that train in their own process: when they do, and that each leaves nothing to the next."""

import gc
import weakref

import pytest

import raycap
from raycap.engine import tune
from raycap.engine.cluster.hardware import Hardware
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import Cluster, Machine
from raycap.sweeping import searcher
from raycap.training.loop import Loop

TAGGER = {"use": "train_tagger", "images": "pixels", "backbone": "test_resnet", "pretrained": False}
STEPS = {
    "pixels": {"use": "decode", "size": 32},
    "tagger": TAGGER | {"train": {"epochs": 1, "batch_size": 16}},
    "scores": {"use": "tag", "model": "tagger", "images": "pixels", "compile": False},
    "concepts": {"use": "threshold", "scores": "scores", "value": 0.3},
}
RATES = {"tagger.train.learning_rate": {"log_uniform": [1e-4, 1e-2]}}


def job_of(data, space, **sweep):
    return {"data": str(data), "steps": STEPS, "sweep": {"space": space, "maximize": "concepts.f1", **sweep}}


class Asked(Exception):
    pass


@pytest.mark.parametrize(
    ("cards", "size", "trials", "changes", "expected"),
    [
        (1, 80, 4, {}, (1, 1)),
        (1, 80, 20, {}, (4, 0.25)),
        (8, 80, 20, {}, (16, 0.5)),
        (8, 2, 20, {}, (8, 1)),
        (8, 0.2, 20, {}, (1, 0)),
        (8, 80, 4, {}, (1, 0)),
        (8, 80, 20, {"tagger.resources.workers": 2}, (1, 0)),
    ],
)
def test_a_trial_takes_the_share_of_a_gpu_that_holds_it_or_else_starts_workers(
    direct, phantoms, tmp_path, monkeypatch, cards, size, trials, changes, expected
):
    def run_trials(search, trial, shared, at_once, cpus, halving, gpus):
        raise Asked(at_once, gpus)

    machine = Machine(16 * cards, cards)
    monkeypatch.setattr(Runtime, "cluster", Cluster((machine,)))
    for module in ("sweeping.seating", "estimating.assessment"):
        nodes = [Hardware("node", machine, 2**40, int(size * 2**30))]
        monkeypatch.setattr(f"raycap.{module}.hardware_of", lambda cluster, nodes=nodes: nodes)
    monkeypatch.setattr(searcher.Searcher, "board", None)
    monkeypatch.setattr(tune, "run_trials", run_trials)
    with pytest.raises(Asked) as asked:
        raycap.sweep(job_of(phantoms, RATES, trials=trials), out=tmp_path, overrides=changes, progress=False)
    assert asked.value.args == expected


def test_trials_in_one_process_score_as_separate_runs_and_keep_no_model(
    direct, phantoms, tmp_path, monkeypatch
):
    from torch import distributed

    weights, run = [], Loop.run

    def watched(loop, *given):
        weights.extend(map(weakref.ref, loop.objective.parameters()))
        return run(loop, *given)

    if distributed.is_initialized():
        distributed.destroy_process_group()
    job = job_of(phantoms, {"tagger.train.learning_rate": [1e-2, 1e-3]}) | {"score_on": ["valid"]}
    with monkeypatch.context() as patches:
        patches.setattr(Loop, "run", watched)
        patches.setattr("raycap.engine.train.train_on_workers", None)
        found = raycap.sweep(job, out=tmp_path / "sweep", progress=False)["sweep"]["best"]
    gc.collect()
    assert weights and not any(each() is not None for each in weights)
    (last,) = (each for each in found if each["values"]["tagger.train.learning_rate"] == 1e-3)
    alone = raycap.run(job, out=tmp_path / "run", overrides=last["values"], progress=False)
    assert alone["metrics"]["valid"]["f1"] == last["score"]
