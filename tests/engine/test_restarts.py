"""Training workers and trials that die, on one node. tests/faults has whole jobs on several."""

import os
import signal
import time
from datetime import timedelta
from functools import partial
from importlib import import_module

import pytest

from raycap.engine.resources import Placement
from raycap.errors import InputError, RaycapError

pytestmark = pytest.mark.usefixtures("cluster")


def first_time(folder, name):
    try:
        (folder / name).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def add_ranks(folder, post):
    import torch

    rank = torch.distributed.get_rank()
    if first_time(folder, f"started-{rank}"):
        if rank == 0:
            # As under NCCL, which never tells a rank that its peer has gone.
            time.sleep(3600)
        # The first rank may still be joining the group. It would then sleep in the second attempt instead.
        while not (folder / "started-0").exists():
            time.sleep(0.05)
        os.kill(os.getpid(), signal.SIGKILL)
    torch.distributed.all_reduce(total := torch.tensor(rank + 1))
    (folder / f"sum-{rank}").write_text(str(total.item()))


def test_a_killed_rank_restarts_the_group_and_the_rank_that_waits_for_it(tmp_path):
    from raycap.engine.train import train_on_workers

    train_on_workers(partial(add_ranks, tmp_path), Placement(2, 1, 0), str(tmp_path), 1, lambda news: None)
    assert [path.read_text() for path in tmp_path.glob("sum-*")] == ["3", "3"]


def fails_after_a_step(folder, post):
    import torch
    from deepspeed.utils import groups

    from raycap.models.devices import Device
    from raycap.training.objective import Objective
    from raycap.training.settings import Training
    from raycap.training.zero import Sharded

    Sharded(Objective(torch.nn.Linear(2, 2)), Training(), Device.choose(False))
    timeout = groups._get_data_parallel_group()._get_backend(torch.device("cpu")).options._timeout
    with (folder / "attempts").open("a") as file:
        print(timeout, file=file)
    post("a step")
    raise ValueError("Expected more than 1 value per channel")


def with_nccls_default_timeout(work, post):
    torch_groups = import_module("torch.distributed.distributed_c10d")
    torch_groups.default_pg_timeout = timedelta(minutes=10)
    work(post)


def test_an_error_that_cannot_pass_spends_no_restart_and_deepspeed_keeps_the_long_timeout(tmp_path):
    from raycap.engine.train import train_on_workers

    work = partial(with_nccls_default_timeout, partial(fails_after_a_step, tmp_path))
    with pytest.raises(RaycapError, match="ValueError: Expected more than 1 value"):
        train_on_workers(work, Placement(1, 1, 0), str(tmp_path), 2, lambda news: None)
    assert (tmp_path / "attempts").read_text() == "0:30:00\n"


class Listed:
    def __init__(self, *proposals):
        self.left, self.outcomes = list(proposals), {}

    def ask(self):
        return self.left.pop(0) if self.left else None

    def tell(self, proposal, outcome):
        self.outcomes[proposal] = outcome


def mortal(folder, proposal, report):
    if proposal == "always" or (proposal == "once" and first_time(folder, "died")):
        os.kill(os.getpid(), signal.SIGKILL)
    return proposal.upper()


@pytest.mark.slow
def test_a_trial_whose_process_dies_is_run_again_a_few_times(tmp_path):
    from raycap.engine.tune import run_trials

    run_trials(search := Listed("never", "always", "once"), mortal, tmp_path, at_once=2, cpus=1)
    failure = search.outcomes.pop("always")
    assert (type(failure), str(failure)) == (RaycapError, "The trial's process died 4 times.")
    assert search.outcomes == {"never": "NEVER", "once": "ONCE"}


def trains(folder, proposal, report):
    from raycap.engine.train import train_on_workers

    trial = os.getpid()

    def work(post):
        if first_time(folder, "died"):
            os.kill(trial, signal.SIGKILL)
            time.sleep(3600)

    train_on_workers(work, Placement(1, 2, 0), str(folder), 0, lambda news: None)
    return "trained"


@pytest.mark.slow
def test_a_trial_that_dies_in_training_gives_its_workers_back(tmp_path):
    from raycap.engine.tune import run_trials

    run_trials(search := Listed("every CPU"), trains, tmp_path, at_once=1, cpus=0)
    assert (search.outcomes, (tmp_path / "died").exists()) == ({"every CPU": "trained"}, True)


def test_a_wait_for_nodes_ends_with_the_workers_that_fit_or_with_an_error(monkeypatch):
    from raycap.engine.cluster.lost_nodes import NODE_WAIT, await_room

    monkeypatch.setenv(NODE_WAIT, "0")
    helper = Placement(1, 1, 0)
    assert await_room(Placement(5, 1, 0), lambda: None) == Placement(2, 1, 0)
    assert await_room(Placement(2, 1, 0, helper), lambda: None) == Placement(1, 1, 0, helper)
    with pytest.raises(RaycapError, match="no room for 1 x 3 CPU"):
        await_room(Placement(2, 3, 0), lambda: None)
    monkeypatch.setenv(NODE_WAIT, "soon")
    with pytest.raises(InputError, match="a number of seconds, not 'soon'"):
        await_room(helper, lambda: None)
