"""The tagger on ONNX Runtime, against the same tagger in plain PyTorch."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch

import raycap
from benchmarks.common.taggers import draw_taggers, store_taggers, tagger, tagging_job
from raycap.concepts.taggers.onnx_batches import for_batches
from raycap.concepts.taggers.onnx_export import NotExported, exported
from raycap.concepts.taggers.onnx_int8 import in_int8, rounding_error
from raycap.concepts.taggers.onnx_scorer import OnnxScorer
from raycap.corpus.images.decode import decode
from raycap.store.folder import Folder
from raycap.store.shards import Shard

PIXELS = np.random.default_rng(0).integers(0, 256, (9, 64, 64, 3), dtype=np.uint8)


@pytest.mark.parametrize("backbone", ["efficientnet_b0", "test_resnet", "test_convnext", "test_vit"])
def test_scores_are_those_of_torch(tmp_path, backbone):
    model = tagger(*draw_taggers(tmp_path, 1, PIXELS, backbone), backbone)
    expected, graph = model(torch.tensor(PIXELS)).sigmoid().numpy(), exported(model, 64)
    assert np.ptp(expected, axis=0).max() > 0.005
    np.testing.assert_allclose(OnnxScorer(graph, threads=3)(PIXELS), expected, atol=2e-5)
    batched = OnnxScorer(for_batches(graph), threads=2)
    assert batched.takes_batches
    np.testing.assert_array_equal(batched(PIXELS), OnnxScorer(graph)(PIXELS))
    np.testing.assert_array_equal(batched(PIXELS[None, :2])[0], batched(PIXELS[:2]).max(0))
    if backbone == "efficientnet_b0":
        assert [node.op_type for node in onnx.load_from_string(graph).graph.node].count("Resize") >= 16


def test_a_model_that_tracing_would_change_is_refused():
    class Branching(torch.nn.Module):
        def forward(self, pixels):
            return pixels.float().mean((1, 2)) + int(pixels.sum())

    with pytest.raises(NotExported, match="differ"):
        exported(Branching(), 16)


def test_an_actor_needs_no_torch_and_turns_the_runtimes_telemetry_off(tmp_path):
    (tmp_path / "graph").write_bytes(exported(tagger(backbone="test_resnet"), 32))
    script = (
        "import os, sys; from raycap.steps.concepts.tag import _on_onnx;"
        "assert 'onnxruntime' not in sys.modules;"
        "_on_onnx(open(sys.argv[1], 'rb').read(), 1, 'fp32');"
        "print('torch' in sys.modules, os.environ[sys.argv[2]])"
    )
    command = [sys.executable, "-c", script, tmp_path / "graph", "ORT_DISABLE_TELEMETRY"]
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output(command, env=variables, text=True).split() == ["False", "1"]


def test_the_step_gives_the_same_scores_on_either_and_falls_back_to_torch(
    direct, phantoms, tmp_path, monkeypatch, capsys
):
    job, weights = tagging_job(1, "test_resnet", 64), draw_taggers(tmp_path, 1, PIXELS, "test_resnet")
    calls, logits = [], OnnxScorer.__call__
    monkeypatch.setattr(OnnxScorer, "__call__", lambda *given: calls.append(1) or logits(*given))

    def scores(out, **overrides):
        calls.clear()
        store_taggers(job, phantoms, out, weights)
        raycap.run(job, data=phantoms, out=out, overrides=overrides)
        rows = json.loads((out / "run.json").read_text())["steps"]["scores"]["rows"]["test"]
        return Shard(Folder(out / "steps" / rows), 0, False).read().values, len(calls)

    plain, used = scores(tmp_path / "plain", **{"scores.compile": False})
    assert not used
    fast, used = scores(tmp_path / "fast")
    assert used == 3
    np.testing.assert_allclose(fast, plain, atol=2e-5)
    monkeypatch.setattr(torch.onnx, "export", lambda *given, **options: 1 / 0)
    assert np.array_equal(scores(tmp_path / "fallen")[0], plain)
    assert "on torch, since ONNX Runtime fails on it: division by zero" in capsys.readouterr().err


def test_in_int8_the_convolutions_are_whole_numbers_and_the_logits_stay_near(tmp_path, capfd):
    coarse = np.random.default_rng(0).integers(0, 256, (24, 4, 4, 3), dtype=np.uint8)
    pixels = coarse.repeat(16, 1).repeat(16, 2)
    model = tagger(*draw_taggers(tmp_path, 1, pixels, "test_resnet"), "test_resnet")
    rounded = in_int8(graph := exported(model, 64), pixels[:16])
    weights = [each for each in onnx.load_from_string(rounded).graph.initializer if len(each.dims) == 4]
    assert sum(each.data_type == onnx.TensorProto.INT8 for each in weights) >= 9
    expected = model(torch.tensor(pixels[16:])).numpy()
    found = np.stack([OnnxScorer(rounded).logits(image) for image in pixels[16:]])
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected - expected.mean(0))
    assert 0 < error < 0.3
    assert rounding_error(graph, rounded, pixels[16:]) == pytest.approx(error, rel=0.01)
    assert in_int8(graph, pixels[:16]) == rounded
    assert not capfd.readouterr().err


@pytest.mark.parametrize("in_hardware", [True, False])
def test_native_leaves_onnx_runtime_only_for_a_cpu_with_bf16(
    phantoms, tmp_path, direct, monkeypatch, in_hardware
):
    monkeypatch.setattr("raycap.steps.concepts.tag.has_bf16", lambda: in_hardware)
    job = tagging_job(1, "test_resnet", 64)
    job["steps"]["scores"]["precision"] = "native"
    pixels = np.stack([decode(each.read_bytes(), 64) for each in sorted(phantoms.glob("train/*"))[:8]])
    store_taggers(job, phantoms, run := tmp_path / "run", draw_taggers(tmp_path, 1, pixels, "test_resnet"))
    raycap.run(job, data=phantoms, out=run)
    assert any(run.rglob("*.onnx")) != in_hardware


def test_a_job_in_int8_keeps_its_ranges_for_new_images(phantoms, tmp_path, direct):
    job = tagging_job(1, "test_resnet", 64)
    job["steps"]["rounded"] = job["steps"]["scores"] | {"precision": "int8"}
    job["steps"]["concepts"] = {"use": "threshold", "scores": "rounded", "value": 0.5}
    job["steps"]["exact"] = {"use": "threshold", "scores": "scores", "value": 0.5}
    job["submit"] = {"concepts": "concepts"}
    pixels = np.stack([decode(each.read_bytes(), 64) for each in sorted(phantoms.glob("train/*"))[:32]])
    store_taggers(job, phantoms, run := tmp_path / "run", draw_taggers(tmp_path, 1, pixels, "test_resnet"))
    raycap.run(job, data=phantoms, out=run)

    steps = json.loads((run / "run.json").read_text())["steps"]
    exact, rounded = (
        Shard(Folder(run / "steps" / steps[name]["rows"]["test"]), 0, False).read().values
        for name in ("scores", "rounded")
    )
    assert 0 < np.linalg.norm(rounded - exact) < 0.3 * np.linalg.norm(exact - exact.mean(0))
    raycap.predict(run, phantoms / "test", out=tmp_path / "new")
    files = [each / "concepts/submission.csv" for each in (run, tmp_path / "new")]
    assert sorted(files[0].read_text().splitlines()) == sorted(files[1].read_text().splitlines())
