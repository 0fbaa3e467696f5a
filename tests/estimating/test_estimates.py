"""The papers' architectures on the meta device, against counts worked out from their layers' shapes."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import timm
import torch
import typer

import raycap
from raycap.captions.captioner import Captioner
from raycap.captions.instructblip.recipes import apply_recipe
from raycap.captions.settings import Lora
from raycap.cli.shared.run_tables import show
from raycap.engine.cluster import hardware
from raycap.engine.cluster.remote_calls import granted_gpus, on_a_worker
from raycap.engine.cluster.runtime import joined_cluster
from raycap.engine.resources import Cluster, Limits, Machine, NodeType, Resources
from raycap.job.spec.files import parse_assignments
from raycap.sizing import shapes
from tests.estimating.conftest import GB, node


def linear(inputs, outputs):
    return (inputs + 1) * outputs


NORM = 2 * 768
SELF, CROSS = 4 * linear(768, 768) + NORM, 2 * linear(768, 768) + 2 * linear(1408, 768) + NORM
FEED = linear(768, 3072) + linear(3072, 768) + NORM
WORDS = 30523 * 768
# Each Q-Former layer has a feed-forward block for the text and one for the queries.
QFORMER = 32 * 768 + 512 * 768 + NORM + 12 * (SELF + 2 * FEED) + 6 * CROSS
XL_BRIDGE, VICUNA_BRIDGE = QFORMER + linear(768, 2048), QFORMER + linear(768, 4096)
XL_TABLE, VICUNA_TABLE = 32128 * 2048, 32001 * 4096
FLAN_T5_XL, VICUNA_7B = 2_849_757_184, 6_738_415_616 + 2 * 4096
XL_LORA = 16 * (24 * 12 * 2 * 2048 + 48 * 3 * (2048 + 5120))
VICUNA_LORA = 16 * 32 * (4 * 2 * 4096 + 3 * (4096 + 11008))
CARD_24, CARD_80 = node(16, 128, 1, 24), node(16, 256, 1, 80)


def trained(dry_run, models, model, *nodes, job="instructblip", **changes):
    tagger = {"tagger.backbone": models["resnet"]} if job == "instructblip" else {}
    return dry_run(job, *nodes, **{"base.model": models[model]} | tagger | changes)


@pytest.mark.parametrize(
    ("model", "recipe", "count"),
    [
        ("xl", "bridge", XL_BRIDGE),
        ("xl", "lora", XL_BRIDGE + XL_LORA),
        ("xl", "full", XL_BRIDGE + FLAN_T5_XL - 2 * XL_TABLE),
        ("xl", "aueb", pytest.approx(180e6, rel=0.05)),
        ("xl", "ds4dh", pytest.approx(360e6, rel=0.05)),
        ("vicuna", "bridge", VICUNA_BRIDGE),
        ("vicuna", "lora", VICUNA_BRIDGE + VICUNA_LORA),
        ("vicuna", "full", VICUNA_BRIDGE + VICUNA_7B - 2 * VICUNA_TABLE),
    ],
)
def test_each_recipe_trains_its_weights_and_the_estimate_holds_their_state(
    dry_run, models, model, recipe, count
):
    changes = {"captioner.recipe": recipe, "captioner.train.accumulation": 4}
    plan = trained(
        dry_run, models, model, CARD_80, **changes | {"captioner.train.activation_checkpointing": False}
    )
    estimate = plan["by_name"]["captioner"]["estimate"]
    whole = WORDS + {"xl": XL_BRIDGE + FLAN_T5_XL, "vicuna": VICUNA_BRIDGE + VICUNA_7B}[model]
    adapters = {"xl": XL_LORA, "vicuna": VICUNA_LORA}[model] * (recipe == "lora")
    assert (estimate["trained_weights"], estimate["weights"]) == (count, whole + adapters)
    # The ZeRO paper's 16 bytes for a trained weight, and 2 for a frozen one.
    least = 2 * estimate["weights"] + 14 * estimate["trained_weights"]
    assert least < estimate["gpu_memory"] < 1.3 * least + 16 * GB


def test_a_model_on_the_meta_device_has_the_counts_of_the_loaded_one(tiny):
    for source in tiny.values():
        apply_recipe(model := Captioner.load(source, torch.float32), "lora", Lora(rank=4))
        sizes = [(each.numel(), each.requires_grad) for each in model.parameters()]
        weights = shapes.blip(source, "lora", Lora(rank=4)).captioner.weights
        assert (weights.total, weights.trained) == (sum(n for n, _ in sizes), sum(n * on for n, on in sizes))


def test_a_backbone_keeps_what_a_real_backward_pass_keeps():
    model, kept = timm.create_model("resnet18", num_classes=0), {}

    def note(tensor):
        kept[tensor.data_ptr()] = tensor.numel() * (tensor.ndim == 4 and len(tensor) == 2)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = model.forward_features(torch.zeros(2, 3, 64, 64))
    assert shapes.backbone("resnet18", 64).kept == pytest.approx(sum(kept.values()) / len(output), rel=0.05)


@pytest.mark.parametrize(
    ("model", "recipe", "nodes", "lacks", "setting"),
    [
        ("xl", "full", [CARD_24], "GPU memory", "train.offload=true"),
        ("xl", "full", [node(16, 32, 1, 24)], "GPU memory", "recipe=lora"),
        ("vicuna", "lora", [node(16, 12, 1, 12)], "GPU memory", "quantize=nf4"),
        ("xl", "full", [node(8, 32)], "host memory", "recipe=lora"),
    ],
)
def test_what_cannot_fit_is_refused_and_fits_with_the_named_settings(
    dry_run, models, model, recipe, nodes, lacks, setting
):
    plan = trained(dry_run, models, model, *nodes, **{"captioner.recipe": recipe})
    step = plan["by_name"]["captioner"]
    assert (plan["runnable"], step["fits"], lacks in step["notes"][0]) == (False, False, True)
    assert f"captioner.{setting}" in step["fix"]
    changes = {"captioner.recipe": recipe} | parse_assignments(step["fix"])
    mended = trained(dry_run, models, model, *nodes, **changes)["by_name"]["captioner"]
    assert (mended["fits"], mended["fix"]) == (True, [])


def test_more_gpus_share_the_state_and_zero_3_the_weights(dry_run, models):
    def need(gpus, stage):
        changes = {"captioner.recipe": "full", "captioner.train.zero_stage": stage}
        changes |= {"captioner.train.batch_size": 4 * gpus, "captioner.train.accumulation": 4}
        return trained(dry_run, models, "xl", node(64, 512, gpus, 80), **changes)["by_name"]["captioner"][
            "estimate"
        ]

    one, eight, sharded = need(1, 2), need(8, 2), need(8, 3)
    assert one["gpu_memory"] - eight["gpu_memory"] == pytest.approx(18 * one["trained_weights"] * 7 / 8)
    assert eight["gpu_memory"] - sharded["gpu_memory"] == pytest.approx(2 * one["weights"] * 7 / 8)


def test_mixer_on_xl_does_not_fit_a_small_machine_even_before_its_metrics_are_there(dry_run, models, capsys):
    plan = trained(dry_run, models, "xl", node(2, 16), job="aueb/1960-mixer")
    assert not plan["by_name"]["captioner"]["fits"]
    with pytest.raises(typer.Exit):
        show(plan, as_json=False)
    shown = capsys.readouterr().out
    assert "captioner: It does not fit: it needs about" in shown
    assert "with 3.0 billion weights" in shown
    with pytest.raises(typer.Exit):
        show(trained(dry_run, models, "xl", node(2, 64), job="aueb/1960-mixer"), as_json=False)
    assert " train_mixer no maybe " in " ".join(capsys.readouterr().out.split())


def test_the_table_calls_the_gpu_estimate_unmeasured(dry_run, models, capsys):
    show(trained(dry_run, models, "xl", CARD_80), as_json=False)
    assert "GPU memory is unmeasured" in capsys.readouterr().out


def test_tokens_that_the_disk_cannot_hold_are_refused(dry_run, models):
    tokens = 149 * 257 * 1408 * 2
    job = {"steps": {"pixels": {"use": "decode"}, "base": {"use": "instructblip", "model": models["xl"]}}}
    job["steps"]["vision"] = {"use": "vision_tokens", "model": "base", "images": "pixels"}
    step = dry_run(job, disk=(tokens - 1) / GB)["by_name"]["vision"]
    assert (step["estimate"]["disk"], step["fits"], step["fix"]) == (tokens, False, ["vision.store=false"])
    assert dry_run(job, disk=(tokens + 1) / GB)["runnable"]


def test_on_ray_a_pretended_gpu_gets_the_steps_and_its_size_is_asked_of_the_node(
    cluster, models, phantoms, tmp_path, monkeypatch
):
    (real,) = hardware.hardware_of(joined_cluster())
    assert (real.machine, 0 < real.memory <= psutil.virtual_memory().total) == (Machine(2, 1), True)
    more = Limits(Machine(2, 1), (NodeType(Machine(8, 4), 2),))
    assert hardware.hardware_of(Cluster.of([Machine(2, 1)], more)) is None

    monkeypatch.setattr(hardware, "_sizes", lambda: (128 * 2**30, 24 * 2**30))
    changes = {"base.model": models["xl"], "tagger.backbone": models["resnet"], "captioner.recipe": "full"}
    plan = raycap.run("instructblip", data=phantoms, out=tmp_path, overrides=changes, dry_run=True)
    steps = {step["name"]: step for step in plan["steps"]}
    assert {steps[name]["on"] for name in ("tagger", "vision", "captioner", "captions")} == {
        "1 x 1 CPU + 1 GPU"
    }
    assert (steps["pixels"]["on"], steps["vision"]["fits"], plan["memory_checked"]) == (
        "1 x 1 CPU",
        True,
        True,
    )
    assert "of GPU memory for each worker, which has 24.0 GB" in steps["captioner"]["notes"][0]


def test_ray_gives_a_pretended_gpu_to_one_step_at_a_time(cluster, tmp_path):
    def hold():
        (tmp_path / "gpu").mkdir()
        time.sleep(0.3)
        (tmp_path / "gpu").rmdir()
        return granted_gpus()

    placement = joined_cluster().place("inference", Resources())
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(on_a_worker, [hold] * 2, [placement] * 2)) == [1, 1]
    assert on_a_worker(granted_gpus, joined_cluster().place("inference", Resources(), "cpu")) == 0


def test_the_largest_gpu_is_read_from_the_driver(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '23034\\n81559\\n'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert hardware.this_machine().gpu_memory == 81559 * 2**20
