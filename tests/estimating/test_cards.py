"""The bundled jobs for GPUs, on pretended cards."""

import re

import pytest

from raycap.job.spec.bundled import BUNDLED
from raycap.job.spec.files import read_job
from tests.estimating.conftest import GB, node


def changes_of(job, models):
    if job == "instructblip":
        return {"base.model": models["xl"], "tagger.backbone": models["efficientnet"]}
    return {"base.model": models["gemma"], "rewarded.reward": {"rouge1": 1, "bertscore": 0}} | {
        "rewarded.metric_models.bertscore": models["bert"]
    }


@pytest.mark.parametrize("cards", [1, 8, 64])
@pytest.mark.parametrize("size", [24, 80])
@pytest.mark.parametrize("job", ["instructblip", "medgemma"])
def test_each_training_fits_and_every_worker_has_images_in_every_pass(dry_run, models, job, size, cards):
    nodes = [node(64, 1000, min(cards, 8), size)] * -(-cards // 8)
    plan, written = dry_run(job, *nodes, **changes_of(job, models)), read_job(job)["steps"]
    for step in (each for each in plan["steps"] if each["estimate"]):
        assert (step["fits"], step["notes"]) == (True, [])
        assert step["estimate"]["gpu_memory"] < size * GB
    for name in (name for name, step in written.items() if "train" in step):
        step, batch = plan["by_name"][name], written[name]["train"]["batch_size"]
        assert step["on"] == f"{min(cards, batch)} x 4 CPU + 1 GPU"
        if name != "tagger":
            passes = int(re.fullmatch(r"(\d+) pass(es)? of \d+ images? a step", step["passes"])[1])
            assert batch // passes >= min(cards, batch)
            assert passes <= (1 if cards > 1 and size == 80 else 16 if size == 24 else 3)


def test_no_job_for_gpus_names_its_passes():
    for file in BUNDLED.rglob("*.yaml"):
        if file.parent.name != "parts" and (job := read_job(file)).get("device") != "cpu":
            assert not re.search("accumulation|activation_checkpointing", str(job)), file


def test_a_card_that_holds_no_whole_image_checkpoints(dry_run, models):
    step = dry_run("medgemma", node(16, 128, 1, 10), **changes_of("medgemma", models))["by_name"]["captioner"]
    assert step["fits"]
    assert step["passes"].endswith("of the layers checkpointed")


def test_gemmas_tower_is_estimated_near_its_peak_on_an_h100(dry_run, models):
    """Batches of 128 took 15.7 GiB."""
    changes = changes_of("medgemma", models) | {"vision.batch_size": 128}
    estimate = dry_run("medgemma", node(16, 128, 1, 80), **changes)["by_name"]["vision"]["estimate"]
    assert estimate["gpu_memory"] == pytest.approx(15.7 * GB, rel=0.25)
