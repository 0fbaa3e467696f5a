"""One worker's checkpoints, on storage that is slow or fails. test_loop.py resumes on two workers."""

from threading import Event
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load, save
from torch import nn

from benchmarks.training.checkpoint import Regression
from raycap.models.devices import Device
from raycap.store.checksums import Damaged
from raycap.store.results import Result
from raycap.training.loop import Loop
from raycap.training.objective import Examples
from raycap.training.settings import CHECKPOINT, WEIGHTS, Training
from tests.direct import join_alone

INPUTS = np.random.default_rng(0).normal(size=(12, 40)).astype(np.float32)
STATE_BYTES = 12 * 3 * 41 * 40


@pytest.fixture(autouse=True)
def alone(direct, monkeypatch):
    join_alone()
    monkeypatch.setattr("raycap.training.pieces.PIECE_VALUES", 1000)


def loop_in(result):
    torch.manual_seed(0)
    model, examples = (
        nn.ModuleList(nn.Linear(40, 40) for _ in range(3)),
        Examples([0] * 12, INPUTS.__getitem__),
    )
    settings = Training(epochs=1, batch_size=2, checkpoint_steps=2, learning_rate=1e-2)
    return Loop(Regression(model), examples, examples, settings, Device.choose(False), result)


def stopping_at(step):
    def on_step(history):
        if len(history.losses) == step:
            raise InterruptedError

    return on_step


@pytest.fixture
def unbroken(tmp_path):
    return loop_in(Result(tmp_path / "unbroken")).run().losses


def watched(folder, before_write):
    class Watched(Result):
        def write(self, name, content):
            before_write(name, content)
            super().write(name, content)

    return Watched(folder)


def test_training_goes_on_while_small_pieces_of_the_state_as_it_was_are_stored(tmp_path, unbroken):
    stepped, sizes = Event(), []

    def hold(name, content):
        sizes.append(len(content))
        assert stepped.wait(30), "training waited for storage"

    def on_step(history):
        if len(history.losses) == 3:
            stepped.set()
            raise InterruptedError

    with pytest.raises(InterruptedError):
        loop_in(watched(tmp_path, hold)).run(on_step)
    assert max(sizes) < STATE_BYTES / 10 < sum(sizes) / 10
    resumed = loop_in(Result(tmp_path))
    assert len(resumed.history.losses) == 2
    assert resumed.run().losses == unbroken


@pytest.mark.parametrize("lost", ["-exp_avg-0-2.safetensors", CHECKPOINT])
def test_a_save_that_fails_stops_training_and_leaves_the_one_before(tmp_path, unbroken, lost):
    def fail(name, content):
        if name.endswith(lost) and len(loop.history.losses) >= 4 and list(tmp_path.glob("checkpoint-4-*")):
            raise OSError("The disk is full")

    loop = loop_in(watched(tmp_path, fail))
    with pytest.raises(OSError, match="disk is full"):
        loop.run()
    resumed = loop_in(Result(tmp_path))
    assert len(resumed.history.losses) == 2
    assert resumed.run().losses == unbroken
    assert not list(tmp_path.glob("checkpoint-*"))


def test_without_room_on_the_workers_disk_the_pieces_are_stored_at_once(tmp_path, unbroken, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=0))
    monkeypatch.setattr("raycap.training.pieces.TemporaryFile", None)
    with pytest.raises(InterruptedError):
        loop_in(Result(tmp_path)).run(stopping_at(5))
    resumed = loop_in(Result(tmp_path))
    assert len(resumed.history.losses) == 4
    assert resumed.run().losses == unbroken


def test_a_damaged_piece_is_noticed_and_mending_removes_every_piece(tmp_path):
    with pytest.raises(InterruptedError):
        loop_in(result := Result(tmp_path / "step-fit-0")).run(stopping_at(3))
    piece = next(tmp_path.glob("*/checkpoint-*-exp_avg_sq-0-1.safetensors"))
    piece.write_bytes(piece.read_bytes()[:-4] + b"1234")
    with pytest.raises(Damaged, match=piece.name):
        loop_in(result)
    assert result.damaged() == [piece.name]
    result.reopen([piece.name])
    assert not result.files()


def test_a_checkpoint_in_one_file_goes_on_as_torchs_own_optimizer_does(tmp_path):
    torch.manual_seed(1)
    plain = Regression(nn.ModuleList(nn.Linear(40, 40) for _ in range(3)))
    adam, losses = torch.optim.AdamW(plain.parameters(), 1e-2, weight_decay=0), []
    for rows in np.random.default_rng([0, 0]).permutation(12).reshape(6, 2):
        if len(losses) == 2:
            state = {"history/losses": torch.tensor(losses), "history/valid_losses": torch.empty(0)}
            for name, each in plain.model.named_parameters():
                state |= {
                    name: each,
                    **{f"{key}/{name}": adam.state[each][key] for key in ("exp_avg", "exp_avg_sq")},
                }
            Result(tmp_path).write(CHECKPOINT, save(state))
        adam.zero_grad()
        (loss := plain(torch.tensor(INPUTS[rows])) / 2).backward()
        adam.step()
        losses.append(loss.item())
    assert loop_in(Result(tmp_path)).run().losses == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(load(Result(tmp_path).read(WEIGHTS)), dict(plain.model.state_dict()))


@pytest.mark.parametrize("in_parts", [0, 2**30])
def test_the_weights_are_joined_and_checked_on_a_remote_store(tmp_path, monkeypatch, in_parts):
    monkeypatch.setattr("raycap.store.folder._IN_PARTS", in_parts)
    (loop := loop_in(result := Result(f"memory://{tmp_path}"))).run()
    with result.local_file(WEIGHTS) as path:
        content = path.read_bytes()
    torch.testing.assert_close(load(content), dict(loop.objective.model.state_dict()), rtol=0, atol=0)
    result.fs.pipe_file(f"{result.path}/{WEIGHTS}", content[:-4] + b"1234")
    with pytest.raises(Damaged), result.local_file(WEIGHTS):
        pass
