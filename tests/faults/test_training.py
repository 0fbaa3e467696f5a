"""Faults in training, on a tiny InstructBLIP with one rank on each node."""

import json
import signal
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file

import raycap
from raycap.engine.cluster.lost_nodes import NODE_WAIT
from tests.direct import without_ray
from tests.faults.case import results_of

pytestmark = pytest.mark.slow

STEPS, EVERY = 12, 2
TRAIN = {"epochs": 2, "batch_size": 4, "checkpoint_steps": EVERY, "patience": None}
UPSTREAM = {"captioner": ["pixels", "base", "vision"], "mixer": ["pixels", "base", "vision", "captioner"]}
CURVES = r"curves/events\.out\.tfevents\.\d+$"


@pytest.fixture(scope="module")
def job(corpus):
    shared = {"features": "vision", "recipe": "full", "resources": {"workers": 2}}
    steps = {
        "pixels": {"use": "decode", "size": 32},
        "base": {"use": "tiny_instructblip", "size": 32},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels"},
        "captioner": {"use": "train_captioner", **shared, "train": TRAIN | {"learning_rate": 2e-3}},
        "mixer": {
            "use": "train_mixer",
            **shared,
            "model": "captioner",
            "explore": {"max_tokens": 12},
            # The faults count checkpoints, and `best` would store one more, of the starting model.
            "train": TRAIN | {"learning_rate": 1e-4, "keep": "last"},
        },
    }
    for model in UPSTREAM:
        steps[f"by_{model}"] = {"use": "caption", "model": model, "features": "vision", "max_tokens": 12}
    return {"data": str(corpus), "device": "cpu", "shard_size": 12, "score_on": ["test"], "steps": steps}


def run_in_place(job, out):
    with without_ray():
        alone = {f"{step}.resources.workers": 1 for step in UPSTREAM}
        return raycap.run(job, out=out, overrides=alone, progress=False)


@pytest.fixture(scope="module")
def reference(job, tmp_path_factory):
    run_in_place(job, out := tmp_path_factory.mktemp("unbroken"))
    return out


class Training:
    """One training step of the job, which is struck as it stores a drawn checkpoint."""

    def __init__(self, case, job, reference, step, intervals_left=1):
        self.case, self.job, self.step = case, job, step
        case.begin(
            job | {"steps": {name: job["steps"][name] for name in (*UPSTREAM[step], step)}},
            reference,
            UPSTREAM[step],
        )
        self.saved = EVERY * case.rng.randrange(1, STEPS // EVERY - intervals_left)
        case.notes.append(f"at step {self.saved + EVERY} of {STEPS}")

    def held(self, *assignments, arrives=0.5, **options):
        """The checkpoint never arrives whole, so a whole interval of steps is lost: the worst moment."""
        start = partial(self.case.start, *assignments, **options)
        return self.case.holding(r"PUT .*/checkpoint\.safetensors$", self.saved // EVERY, start, arrives)

    def ranks(self, trap):
        """The node and process of each rank. The first stores the checkpoints."""
        first = self.case.sender(trap)
        return [first, *(each for each in self.case.titled("RayTrainWorker") if each != first)]

    def assert_as_unbroken(self, lost=True):
        # Each file of curves is named by its first step, and written when its last one has been made.
        made = {int(path.rpartition(".")[2]): times for path, times in self.case.writes(CURVES).items()}
        redone = {first: times - 1 for first, times in made.items() if times > 1}
        self.case.notes.append(f"{EVERY * sum(redone.values())} steps redone")
        assert sorted(made) == list(range(0, STEPS, EVERY))
        assert redone == ({self.saved: 1} if lost else {})

        runs = self.case.fetch(), self.case.reference
        ours, theirs = (run / "steps" / results_of(run, self.step)[0] for run in runs)
        histories = [json.loads((fit / "history.json").read_text()) for fit in (ours, theirs)]
        for curve in ("losses", "valid_losses"):
            assert histories[0][curve] == pytest.approx(histories[1][curve], rel=1e-4, abs=1e-6)
        weights, expected = (load_file(fit / "weights.safetensors") for fit in (ours, theirs))
        gap = max(np.abs(weights[name] - each).max() for name, each in expected.items())
        self.case.notes.append(f"weights within {gap:.0e}")
        assert gap < 1e-3

        assert self.step not in run_in_place(self.job, runs[0])["computed"]
        for name in ("captions/submission.csv", "metrics.json"):
            assert (runs[0] / name).read_bytes() == (runs[1] / name).read_bytes(), name


@pytest.fixture
def training(case, job, reference):
    return partial(Training, case, job, reference)


@pytest.mark.parametrize(("step", "rank"), [("captioner", 1), ("mixer", 0)])
def test_a_rank_is_killed(case, training, step, rank):
    run = training(step)
    with run.held() as (command, trap):
        ranks = run.ranks(trap)
        assert len({node for node, _ in ranks}) == 2
        ranks[rank][1].kill()
        command.until(lambda: "Restart 1 of 2" in command.said, "the restart")
    command.end()
    run.assert_as_unbroken()


def test_sigterm_frees_the_cluster_and_training_resumes_with_another_number_of_workers(case, training):
    run = training("captioner")
    with run.held() as (command, _):
        case.interrupt(command, signal.SIGTERM)
        assert "Interrupted" in command.end(1)["error"]
        case.assert_idle()
    case.start("captioner.resources.workers=1").end()
    run.assert_as_unbroken()


def test_ctrl_c_in_training_leaves_no_process_of_an_embedded_ray(case, training):
    with training("captioner").held("captioner.resources.workers=1", embedded=True) as (command, _):
        family = case.interrupt(command, signal.SIGINT)
        assert "Interrupted" in command.end(1)["error"]
        case.notes.append(f"{len(family)} processes")
        assert len(family) > 3
        case.assert_gone(family)


def test_a_node_is_killed_and_training_goes_on_with_fewer_workers(case, training):
    run = training("captioner")
    with run.held(env={NODE_WAIT: "2"}) as (command, trap):
        case.lab.cluster.kill_worker(case.rng.choice(run.ranks(trap))[0])
        command.until(lambda: "Restart 1 of 2" in command.said, "the restart")
    command.end()
    assert "Going on with 1 of 2 workers" in command.said
    run.assert_as_unbroken()


def test_the_reward_actors_node_is_killed_and_replaced(case, training):
    # Training runs an interval ahead of the held checkpoint, and must still need rewards after that.
    run = training("mixer", intervals_left=2)
    with run.held("mixer.resources.workers=1", "mixer.reward_resources={workers: 1}", arrives=1.0) as (
        command,
        _,
    ):
        case.lab.cluster.kill_worker(case.titled("_Server")[0][0])
    command.until(lambda: "Waiting up to" in command.said, "it noticed the loss")
    case.lab.cluster.add_worker()
    command.end()
    run.assert_as_unbroken(lost=False)
