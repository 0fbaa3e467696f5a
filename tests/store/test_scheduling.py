"""Which steps run at once, and what a GPU that is out of memory does."""

from contextlib import contextmanager
from threading import Barrier, Event
from unittest import mock

import pytest

import raycap
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import Cluster, Machine
from raycap.errors import RaycapError
from raycap.steps.concepts.threshold import Threshold
from raycap.steps.scoring.score import Score
from tests.store import kinds
from tests.store.conftest import answers, run

pytestmark = pytest.mark.usefixtures("direct")

_SECONDS = 60


@contextmanager
def on(*machines):
    """The test's own steps share nothing, so they need not take turns."""
    with mock.patch.object(Runtime, "cluster", Cluster(machines)), mock.patch("tests.direct._ONE_STEP"):
        yield


def one_worker_each(job):
    steps = {name: step | {"resources": {"workers": 1, "cpus": 1}} for name, step in job["steps"].items()}
    return job | {"steps": steps}


def test_independent_steps_run_side_by_side_where_there_is_room(job, unbroken, tmp_path):
    together = Barrier(2, timeout=_SECONDS)
    kinds.hooks.append(lambda kind, ids: "phantom_test_0" in ids and together.wait())
    with on(Machine(2, 0)):
        run(one_worker_each(job), tmp_path)
    assert answers(tmp_path) == answers(unbroken)


def test_they_take_turns_where_there_is_not(job, tmp_path):
    order = []
    kinds.hooks.append(lambda kind, ids: order.append(kind))
    with on(Machine(1, 0)):
        run(one_worker_each(job), tmp_path)
    assert order == sorted(order, key=order.index)


def test_scoring_neither_waits_for_other_steps_nor_holds_them_up(job, unbroken, tmp_path, monkeypatch):
    scoring, next_step, apply = Event(), Event(), Score.apply

    def score(self, context, splits):
        if context.node.name == "captions:score":
            scoring.set()
            assert next_step.wait(_SECONDS)
        return apply(self, context, splits)

    def bands(kind, ids):
        assert kind != "bands" or scoring.wait(_SECONDS)

    kinds.hooks.append(bands)
    monkeypatch.setattr(Score, "apply", score)
    cut = Threshold.stage
    monkeypatch.setattr(Threshold, "stage", lambda *arguments: next_step.set() or cut(*arguments))
    with on(Machine(2, 0)):
        run(one_worker_each(job), tmp_path)
    assert answers(tmp_path) == answers(unbroken)


@pytest.mark.parametrize(
    ("machines", "decoding", "inference"),
    [
        ([Machine(32, 0), Machine(32, 0), Machine(4, 4)], "64 x 1 CPU", "4 x 1 CPU + 1 GPU"),
        ([Machine(16, 2)], "14 x 1 CPU", "2 x 1 CPU + 1 GPU"),
        ([Machine(1, 1)], "1 x 1 CPU", "1 x 1 CPU + 1 GPU"),
    ],
)
def test_decoding_takes_the_cpus_that_the_gpus_actors_leave(job, tmp_path, machines, decoding, inference):
    with on(*machines):
        plan = raycap.run(job | {"device": "auto"}, out=tmp_path, dry_run=True, progress=False)
    assert [step["on"] for step in plan["steps"][:2]] == [decoding, inference]


def out_of_memory(above, sizes):
    import torch

    def hook(kind, ids):
        sizes.setdefault(kind, []).append(len(ids))
        if len(ids) > above:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")

    kinds.hooks.append(hook)


def test_a_gpu_that_runs_out_of_memory_halves_its_batch_and_keeps_it(job, unbroken, tmp_path):
    out_of_memory(3, sizes := {})
    run(job, tmp_path)
    for kind in ("bands", "brightness"):
        assert (sizes[kind][:3], max(sizes[kind][2:]), sum(sizes[kind][2:])) == ([8, 4, 2], 2, 31)
    assert answers(tmp_path) == answers(unbroken)


def test_one_image_that_does_not_fit_is_an_error(job, tmp_path):
    out_of_memory(0, sizes := {})
    with pytest.raises(
        RaycapError, match="scores: the GPU ran out of memory on the single image phantom_valid_0"
    ):
        run(job, tmp_path)
    assert sizes["bands"] == [8, 4, 2, 1]
