import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest

from raycap.engine.mapper import Mapper
from raycap.engine.resources import Placement
from raycap.errors import InputError, RaycapError

pytestmark = pytest.mark.usefixtures("cluster")


@dataclass
class Recorder(Mapper):
    folder: Path
    fault: str = ""

    def load(self):
        if self.fault == "model":
            raise InputError("no such model")
        with (self.folder / "loads").open("a") as loads:
            print(os.getpid(), file=loads)

    def read(self, item):
        return os.getpid()

    def write(self, item, reader):
        if item == 5 and self.fault == "bug":
            raise ZeroDivisionError("oops")
        if item == 5 and self.fault == "kill" and not (self.folder / "killed").exists():
            (self.folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        (self.folder / f"{item}.shard").write_text(
            f"{reader} {os.getpid()} {os.environ.get('CUDA_VISIBLE_DEVICES')}"
        )
        return item


def run(mapper, placement):
    from raycap.engine.map import map_shards

    counts = []
    map_shards(mapper, range(12), placement, counts.append)
    return sorted(counts)


def test_actors_that_share_a_gpu_and_hold_every_cpu_load_once_and_read_their_own_shards(tmp_path):
    assert run(Recorder(tmp_path), Placement(2, 1, 0.5)) == list(range(12))
    loads = (tmp_path / "loads").read_text().split()
    assert len(loads) == len(set(loads)) <= 2
    for shard in tmp_path.glob("*.shard"):
        reader, writer, gpus = shard.read_text().split()
        assert (reader, writer in loads, gpus) == (writer, True, "0")


def test_an_item_may_be_a_local_function(tmp_path):
    from raycap.engine.map import map_shards
    from raycap.steps.retrieval.pool import _Once

    map_shards(_Once(), [lambda: (tmp_path / "done").touch()], Placement(1, 1, 0), lambda count: None)
    assert (tmp_path / "done").exists()


def test_spare_cpus_decode_for_a_gpu(tmp_path):
    mapper = Recorder(tmp_path)
    mapper.decodes = True
    assert run(mapper, Placement(1, 1, 1)) == list(range(12))
    pairs = [shard.read_text().split()[:2] for shard in tmp_path.glob("*.shard")]
    assert all(reader != writer for reader, writer in pairs)


def test_a_killed_actor_loses_no_shard(tmp_path):
    assert run(Recorder(tmp_path, "kill"), Placement(2, 1, 0)) == list(range(12))
    assert (tmp_path / "killed").exists()


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [("model", InputError, "^no such model$"), ("bug", RaycapError, "ZeroDivisionError: oops")],
)
def test_a_workers_error_comes_back_in_its_own_words_and_frees_its_cpu(tmp_path, fault, kind, message):
    import ray

    with pytest.raises(RaycapError, match=message) as caught:
        run(Recorder(tmp_path, fault), Placement(1, 1, 0))
    assert type(caught.value) is kind
    assert ray.get(ray.remote(num_cpus=2)(lambda: "free").remote(), timeout=120) == "free"


def test_a_long_step_is_worked_through_in_windows_whose_actors_make_room_for_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("raycap.engine.map._FIRST_WINDOW", 2)
    monkeypatch.setattr("raycap.engine.map._SHARDS_A_WORKER", 1)
    assert sorted(run(Recorder(tmp_path), Placement(1, 1, 1))) == list(range(12))
    assert len((tmp_path / "loads").read_text().split()) == 2
