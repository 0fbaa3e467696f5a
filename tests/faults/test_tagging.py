"""Faults in inference, commits and sweeps. The steps under test are k-NN actors and thresholds: no torch."""

import signal
from contextlib import suppress
from functools import partial

import psutil
import pytest

import raycap
from raycap.engine.cluster.lost_nodes import NODE_WAIT
from raycap.engine.crash_notes import TRIES
from tests.direct import without_ray
from tests.faults.case import SHARD, until

ACTORS, SHARDS = 2, 12
KNN_SHARD = f"knn-rows-\\w+{SHARD}"
LEDGER = r"sweep-\w+/\d+\.json$"
SWEEP = {"space": {"concepts.value": {"uniform": [0.1, 0.9]}}, "maximize": "concepts.f1", "trials": 80}
BLOCKS = 8


@pytest.fixture(scope="module")
def job(corpus, tmp_path_factory):
    import torch
    import transformers

    encoder = tmp_path_factory.mktemp("encoder")
    torch.manual_seed(0)
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    transformers.ResNetModel(config).save_pretrained(encoder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(encoder)
    steps = {
        "pixels": {"use": "decode", "size": 32},
        "vectors": {"use": "embed", "images": "pixels", "model": str(encoder)},
        "scores": {"use": "knn", "embeddings": "vectors", "neighbours": 3, "resources": {"workers": ACTORS}},
        "concepts": {"use": "threshold", "scores": "scores", "value": 0.5},
    }
    return {"data": str(corpus), "device": "cpu", "shard_size": 2, "steps": steps}


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    def run(command, **more):
        out = tmp_path_factory.mktemp("unbroken")
        with without_ray():
            command(job | more, out=out, overrides={"scores.resources.workers": 1}, progress=False)
        return out

    return run


@pytest.fixture(scope="module")
def reference(unbroken):
    return unbroken(raycap.run)


@pytest.fixture
def inference(case, job, reference):
    """Starts the job, and holds it while a drawn shard of k-NN scores is on its way to the store."""
    case.begin(job, reference, ["pixels", "vectors"])
    skip = case.rng.randrange(1, SHARDS - 2)
    case.notes.append(f"at shard {skip + 1} of {SHARDS}")
    return lambda *assignments, arrives=0.5, **options: case.holding(
        f"PUT .*{KNN_SHARD}", skip, partial(case.start, *assignments, **options), arrives
    )


def assert_redone_at_most(case, in_flight):
    writes = case.writes(KNN_SHARD)
    redone = writes.total() - len(writes)
    case.notes.append(f"{redone} redone")
    assert len(writes) == SHARDS
    assert redone <= in_flight
    case.assert_as_unbroken()


def test_an_actor_is_killed(case, inference):
    with inference(arrives=case.rng.choice([0.0, 0.5, 1.0])) as (command, trap):
        _, actor = case.sender(trap)
        assert "MapWorker" in actor.cmdline()[0]
        actor.kill()
    command.end()
    assert_redone_at_most(case, 1)


def test_the_driver_is_killed_in_inference_and_resumes_with_another_number_of_actors(case, inference):
    with inference() as (command, _):
        command.kill()
        until(lambda: not case.titled("MapWorker"), "the dead driver's actors to end")
    case.start("scores.resources.workers=1").end()
    assert_redone_at_most(case, ACTORS)


@pytest.mark.slow
@pytest.mark.parametrize("arrives", [0.0, 0.5, 1.0], ids=["empty", "torn", "whole"])
def test_the_driver_is_killed_in_a_commit(case, job, reference, arrives):
    case.begin(job, reference, ["pixels", "vectors", "scores"])
    commits = r"PUT .*(threshold-rows|score-rows)-\w+/result\.json$"
    with case.holding(commits, case.rng.randrange(4), case.start, arrives) as (command, trap):
        command.kill()
    committed = case.writes(r"result\.json$", stored=True)
    assert (trap.request.removeprefix("PUT ") in committed) == (arrives == 1)
    case.start().end()
    case.notes.append(f"in commit {len(committed) + (arrives < 1)}; 0 redone")
    assert set(case.writes(f"threshold-rows-\\w+{SHARD}").values()) == {1}
    assert set(case.writes(r"result\.json$", stored=True).values()) == {1}
    case.assert_as_unbroken()


@pytest.fixture
def sweeping(case, job, unbroken):
    """Starts a sweep in memory, and holds it while it records a drawn block of configurations."""
    case.begin(job | {"sweep": SWEEP}, unbroken(raycap.sweep, sweep=SWEEP), ["pixels", "vectors", "scores"])
    skip = case.rng.randrange(1, BLOCKS - 3)
    case.notes.append(f"at block {skip + 1} of {BLOCKS}")
    return skip, partial(case.holding, f"PUT .*{LEDGER}", skip, partial(case.start, verb="sweep"))


@pytest.mark.slow
def test_a_sweep_is_killed_and_resumed(case, sweeping):
    recorded, hold = sweeping
    with hold(arrives=0.5) as (command, _):
        command.kill()
    searched = case.start(verb="sweep").end()["sweep"]["searched"]
    case.notes.append(f"{searched} of {SWEEP['trials']} configurations left to search")
    assert searched == SWEEP["trials"] * (BLOCKS - recorded) // BLOCKS
    case.assert_as_unbroken("sweep/results.parquet")


@pytest.mark.slow
def test_a_sweep_loses_a_node(case, sweeping):
    with sweeping[1]() as (command, _):
        case.lab.cluster.kill_worker(case.rng.choice(case.titled("ImplicitFunc"))[0])
    assert command.end()["sweep"]["statuses"] == {"done": SWEEP["trials"]}
    case.assert_as_unbroken("sweep/results.parquet")


@pytest.mark.slow
def test_a_trial_that_runs_the_job_is_killed(case, job, unbroken):
    sweep = {"space": {"scores.neighbours": [1, 5]}, "maximize": "concepts.f1"}
    case.begin(job | {"sweep": sweep}, unbroken(raycap.sweep, sweep=sweep), ["pixels", "vectors"])
    skip, start = case.rng.randrange(1, 5), partial(case.start, "scores.resources.workers=1", verb="sweep")
    with case.holding(f"PUT .*{KNN_SHARD}", skip, start) as (command, _):
        for _, trial in case.titled("ImplicitFunc", head=True):
            trial.kill()
    assert command.end()["sweep"]["statuses"] == {"done": 2}
    writes = case.writes(KNN_SHARD)
    case.notes.append(f"at shard {skip + 1}; {writes.total() - len(writes)} redone")
    assert writes.total() - len(writes) <= ACTORS
    case.assert_as_unbroken("sweep/results.parquet")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def test_a_signal_in_inference_leaves_nothing_on_the_cluster(case, inference, number):
    with inference(arrives=1.0) as (command, _):
        case.interrupt(command, number)
        if number == signal.SIGTERM:
            # The shard in flight never ends.
            command.end(1)
    assert "Interrupted" in command.end(1)["error"]
    case.assert_idle()


@pytest.mark.slow
def test_ctrl_c_in_inference_leaves_no_process_of_an_embedded_ray(case, inference):
    with inference(arrives=1.0, embedded=True) as (command, _):
        family = case.interrupt(command, signal.SIGINT)
    assert "Interrupted" in command.end(1)["error"]
    case.notes.append(f"{len(family)} processes")
    assert len(family) > ACTORS
    case.assert_gone(family)


@pytest.mark.slow
def test_a_shard_that_kills_every_worker_fails_the_job(case, inference):
    with inference("scores.resources.workers=1") as (command, trap):
        # An actor holds three parcels, and a new one may take them in another order.
        for number in range(3 * TRIES):
            until(lambda: trap.ports[number:] or command.process.poll() is not None, "another try")  # noqa: B023
            if command.process.poll() is not None:
                break
            # Once one parcel has used up its tries, the command ends the actor while another is held.
            with suppress(*(AssertionError, psutil.NoSuchProcess) if number >= TRIES else ()):
                case.sender(trap, number)[1].kill()
    assert f"{TRIES} workers in turn died" in command.end(1)["error"]


@pytest.mark.slow
def test_the_only_nodes_are_killed_and_one_is_replaced(case, inference):
    with inference("scores.resources.workers=1", "concepts.resources.workers=1") as (command, _):
        for index in {index for index, _ in case.on_nodes()}:
            case.lab.cluster.kill_worker(index)
    command.until(lambda: "Waiting up to" in command.said, "it noticed the loss")
    case.lab.cluster.add_worker()
    command.end()
    assert_redone_at_most(case, 1)


@pytest.mark.slow
def test_the_only_nodes_are_killed_and_the_job_says_so(case, inference):
    with inference(env={NODE_WAIT: "1"}) as (command, _):
        for index in {index for index, _ in case.on_nodes()}:
            case.lab.cluster.kill_worker(index)
    assert "has had no room for 1 x 1 CPU" in command.end(1)["error"]


def test_a_node_is_killed_and_the_job_goes_on_without_it(case, inference):
    with inference() as (command, trap):
        case.lab.cluster.kill_worker(case.sender(trap)[0])
    command.end()
    assert_redone_at_most(case, 1)
