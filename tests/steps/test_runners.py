"""Work that begins in the calling process, and the models that it keeps."""

from dataclasses import dataclass, field
from unittest import mock

import pytest

from raycap.engine import local
from raycap.engine.mapper import Mapper
from raycap.engine.resources import Placement
from raycap.steps.core.runners import WhereverFaster


@dataclass
class Noting(Mapper):
    runner: WhereverFaster
    threaded: bool = False
    model: str = "one"
    loads: list = field(default_factory=list)

    def load(self):
        self.loaded = self.runner.kept(self.model, lambda: self.loads.append(self.model) or self.model)

    def read(self, item):
        return item

    def write(self, item, inputs):
        return item


def on_own_machine():
    return WhereverFaster(mock.Mock(is_alone=True, is_own_machine=True, may_work_here=True))


@pytest.mark.parametrize("threaded", [False, True])
def test_work_that_moves_to_ray_midway_does_each_shard_once(threaded, monkeypatch):
    monkeypatch.setattr(local, "REPAYS_SECONDS", 0)
    monkeypatch.setattr(local, "_BUSY", 99)
    runner, here = on_own_machine(), []
    with mock.patch("raycap.engine.map.map_shards") as on_ray:
        runner.map(Noting(runner, threaded), list(range(30)), Placement(2, 1, 0), here.append)
    sent, left = on_ray.call_args.args[:2]
    assert not hasattr(sent, "loaded")  # Packed and int8 weights cannot be pickled.
    assert here and left and here + left == list(range(30))
    assert runner.runtime.start.called


def test_small_steps_start_no_ray_and_load_a_shared_model_once():
    runner, loads = on_own_machine(), []
    for model in ("one", "one", "other"):
        runner.map(Noting(runner, model=model, loads=loads), [0, 1], Placement(2, 1, 0), lambda item: None)
    assert loads == ["one", "other"]
    assert not runner.runtime.start.called
