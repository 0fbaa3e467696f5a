"""Two DeepSpeed workers, against a plain torch loop in this process."""

import json
import os
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from raycap.training.history import History
from raycap.training.objective import load_trained
from raycap.training.settings import CHECKPOINT, WEIGHTS, Training
from tests.captions.test_mixer import explore
from tests.direct import join_alone
from tests.training.scenarios import RESUMES, ROWS, SCENARIOS, build, run


@pytest.fixture(scope="module")
def models(tiny):
    return {language: source.name for language, source in tiny.items()}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("training")


@pytest.fixture(scope="module")
def results(root, models):
    command = [sys.executable, "-m", "tests.training.scenarios", root, json.dumps(models)]
    workers = [
        subprocess.Popen([*command, rank], env=os.environ | {"LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"})
        for rank in "01"
    ]
    try:
        assert [worker.wait(600) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (json.loads((root / f"results-{rank}.json").read_text()) for rank in "01")
    assert first == second
    return first


def mean_loss(objective, examples, rows):
    targets = [examples.targets[row] for row in rows]
    return objective(**objective.collate(examples.fetch(rows), targets)) / sum(map(objective.weight, targets))


def plain(name, models):
    objective, train, valid, settings = build(SCENARIOS[name], models)
    if name == "shared_norm3":
        objective.checkpoint_activations()  # Batch norm's statistics then see each batch twice.
    trained = {name: each for name, each in objective.model.named_parameters() if each.requires_grad}
    groups = [
        {"params": [each], "lr": settings.learning_rate * objective.rate_scale(name)}
        for name, each in trained.items()
    ]
    optimizer = torch.optim.AdamW(groups, weight_decay=settings.weight_decay)
    losses, valid_losses, visited = [], [], []
    for epoch in range(settings.epochs):
        order = np.random.default_rng([settings.seed, epoch]).permutation(ROWS)
        for start in range(0, ROWS, settings.batch_size):
            optimizer.zero_grad()
            loss = mean_loss(objective.train(), train, order[start : start + settings.batch_size])
            loss.backward()
            if settings.clip:
                torch.nn.utils.clip_grad_norm_(trained.values(), settings.clip)
            optimizer.step()
            losses.append(loss.item())
            visited.append(parameters_to_vector(trained.values()).detach())
        shares = settings.average ** torch.arange(len(visited)).flip(0)
        validated = deepcopy(objective).eval()
        vector_to_parameters(
            shares / shares.sum() @ torch.stack(visited), map(validated.model.get_parameter, trained)
        )
        valid_losses.append(mean_loss(validated, valid, range(ROWS)).item())
    return losses + valid_losses


def losses_of(result):
    return result["losses"] + result["valid_losses"]


@pytest.mark.parametrize(
    "name",
    [
        *(f"{kind}{stage}" for kind in ("stage", "accumulated", "offloaded") for stage in (1, 2, 3)),
        *("unclipped", "recomputed_activations", "llama", "paper", "pixels", "tagger", "other_stage"),
        "shared_norm",
        "shared_norm3",
        "fused_norm",
        "averaged2",
        "averaged3",
        "sized2",
        "sized3",
        *("recorded", "recorded_by_one", "fused_by_one"),
    ],
)
def test_two_workers_give_the_losses_of_one_plain_process(results, models, name):
    assert losses_of(results[name]) == pytest.approx(plain(name, models), rel=2e-5)


@pytest.mark.parametrize("name", ["bf16", "bf16_tagger"])
def test_bf16_stays_close_to_fp32(results, models, name):
    exact = plain(name, models)
    assert losses_of(results[name]) == pytest.approx(exact, rel=0.05)
    assert losses_of(results[name]) != pytest.approx(exact, rel=1e-5)


@pytest.mark.parametrize("name", RESUMES)
def test_a_resumed_run_equals_an_unbroken_one(results, root, name):
    assert results[f"{name}_resumed"]["resumed_at"] == 4
    assert results[f"{name}_resumed"]["restored_exactly"]
    assert losses_of(results[f"{name}_resumed"]) == pytest.approx(losses_of(results[name]), rel=1e-6)
    torch.testing.assert_close(
        load_file(root / f"{name}_resumed" / WEIGHTS), load_file(root / name / WEIGHTS)
    )


def test_workers_with_unequal_cards_follow_the_plan_of_the_smaller(results):
    assert [results[name]["plan"]["passes"] for name in ("sized2", "sized3", "mixer_sized")] == [4, 4, 4]
    assert results["mixer_sized"]["plan"]["zero_stage"] == 3


def test_all_workers_start_again_unfused_if_one_has_to(results):
    assert results["unfused_on_one"]["plan"]["fuses"] is False


def test_each_worker_encodes_its_share_and_has_all_targets(results):
    assert results["encoded"] == [[0, 2], [1, 2], [2, 3], [3, 3], [4, 3]]


def test_only_workers_with_cards_share_the_fused_batch_norm(results):
    assert (results["fused_norm"]["fused"], results["shared_norm"]["fused"]) == (True, False)


def test_a_run_resumes_on_another_number_of_workers(results, root, models, direct):
    join_alone()
    alone = run({}, models, root / "other_workers")
    assert alone["resumed_at"] == 4
    assert losses_of(alone) == pytest.approx(losses_of(results["stage2"]), rel=2e-5)


@pytest.mark.parametrize("name", ["lora3", "paper", "batch_norm", "early", "last", "averaged", "averaged3"])
def test_the_exported_weights_give_the_kept_validation_loss_without_deepspeed(results, root, models, name):
    objective, _, valid, _ = build(SCENARIOS[name], models)
    load_trained(objective.model, load_file(root / name / WEIGHTS))
    loss = mean_loss(objective.eval(), valid, range(ROWS)).item()
    losses = results[name]["valid_losses"]
    assert loss == pytest.approx(losses[-1] if name == "last" else min(losses), rel=1e-5)


def test_the_starting_model_is_kept_if_every_epoch_is_worse(results, root, models):
    objective, _, valid, _ = build(SCENARIOS["spoilt"], models)
    start, kept = objective.model.state_dict(), load_file(root / "spoilt_resumed" / WEIGHTS)
    loss = mean_loss(objective.eval(), valid, range(ROWS)).item()
    assert results["spoilt_resumed"]["start_loss"] == pytest.approx(loss, rel=1e-5)
    assert loss < min(results["spoilt_resumed"]["valid_losses"])
    torch.testing.assert_close(kept, {name: start[name] for name in kept}, rtol=0, atol=0)


def test_a_checkpoint_holds_each_trained_value_once_and_no_frozen_weight(results, root, models):
    objective, *_ = build(SCENARIOS["lora3"], models)
    trained = {name: each for name, each in objective.model.named_parameters() if each.requires_grad}
    assert load_file(root / "lora3" / WEIGHTS).keys() == trained.keys()
    assert not list((root / "lora3").glob("checkpoint-*"))

    objective, *_ = build(SCENARIOS["nan"], models)
    count = sum(each.numel() for each in objective.parameters() if each.requires_grad)
    latest, all_saves = (
        [each.numel() for file in (root / "nan").glob(pattern) for each in load_file(file).values()]
        for pattern in ("checkpoint-4-*", "checkpoint-*")
    )
    # Of the save before it, only the first epoch's weights are left, which are the best so far.
    assert (sum(latest), sum(all_saves)) == (3 * count, 4 * count)
    assert max(all_saves) == 20_011


def test_nan_on_one_worker_stops_all_and_keeps_the_last_checkpoint(results, root):
    assert "NaN or infinity at step 6" in results["nan"]["error"]
    assert len(load_file(root / "nan" / CHECKPOINT)["history/losses"]) == 4
    files = (root / "nan").glob("checkpoint*")
    assert all(each.isfinite().all() for file in files for each in load_file(file).values())


@pytest.mark.parametrize("name", ["unrounded2", "unrounded3"])
def test_under_bf16_the_fp32_weights_start_from_the_checkpoints_own_values(results, root, models, name):
    trained, published = (
        load_file(root / name / WEIGHTS),
        build(SCENARIOS[name], models)[0].model.state_dict(),
    )
    torch.testing.assert_close(trained, {key: published[key] for key in trained}, rtol=1e-6, atol=1e-7)


def test_a_last_batch_with_one_value_for_each_channel_is_learnt_from(results):
    assert len(results["one_value"]["losses"]) == 3
    assert np.isfinite(losses_of(results["one_value"])).all()


def test_training_stops_when_validation_has_not_improved(results):
    losses = results["early"]["valid_losses"]
    assert len(losses) < 30
    assert np.argmin(losses) == len(losses) - 3


def test_tensorboard_shows_each_step_once_after_a_resume(results, root):
    curves = EventAccumulator(str(root / "lora2_resumed" / "curves")).Reload()
    assert [(each.step, each.value) for each in curves.Scalars("loss/train")] == [
        (step, pytest.approx(loss)) for step, loss in enumerate(results["lora2"]["losses"], 1)
    ]
    assert [each.step for each in curves.Scalars("loss/valid")] == [3, 6]


@pytest.mark.parametrize("patience", [1, 2, 3])
def test_the_plateau_schedule_is_torchs(patience):
    losses = np.random.default_rng(patience).random(25).tolist()
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    # torch lowers the rate after more than `patience` bad epochs, and Keras and raycap after that many.
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=patience - 1, threshold=0, eps=0
    )
    settings = Training(learning_rate=1.0, schedule="plateau", plateau_factor=0.5, plateau_patience=patience)
    for epoch, loss in enumerate(losses):
        assert History(4, [], losses).rate(4 * epoch + 1, settings) == optimizer.param_groups[0]["lr"]
        scheduler.step(loss)


@pytest.mark.parametrize("name", ["mixer2", "mixer3", "mixer3_resumed", "mixer_sized"])
def test_mixer_on_two_workers_equals_one_plain_process(results, models, name):
    objective, train, valid, settings = build(SCENARIOS[name], models)
    trained = [each for each in objective.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, settings.learning_rate, weight_decay=settings.weight_decay)
    losses, rewards, valid_rewards = [], [], []

    def batch_of(examples, rows):
        return objective.collate(examples.fetch(rows), [examples.targets[row] for row in rows])

    for epoch in range(2):
        order = np.random.default_rng([0, epoch]).permutation(ROWS).tolist()
        for rows in (order[:8], order[8:16], order[16:]):
            seed = int(np.random.SeedSequence([0, len(losses)]).generate_state(1)[0])
            batch, figures = explore(objective, batch_of(train, rows), (epoch + 1) / 2, seed)
            loss = objective(**batch) / sum(len(train.targets[row].tokens) for row in rows)
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, settings.clip)
            optimizer.step()
            losses.append(loss.item())
            rewards.append(figures["reward"] / len(rows))
        with torch.no_grad():
            valid_rewards.append(objective.quality(objective.model, batch_of(valid, range(ROWS))) / ROWS)
    assert results[name]["losses"] == pytest.approx(losses, abs=1e-4)
    assert results[name]["figures"]["reward"] == pytest.approx(rewards)
    assert results[name]["valid_losses"] == pytest.approx([-each for each in valid_rewards])


def test_mixer_under_zero_3_bears_ranks_that_end_at_2_and_at_20_tokens(results):
    # In the last step only the first worker has an image.
    assert results["mixer_uneven"]["figures"]["length"] == [11, 11, 2]
    assert len(results["mixer_uneven"]["valid_losses"]) == 1
