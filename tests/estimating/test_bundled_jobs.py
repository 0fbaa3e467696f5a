"""Every bundled job for GPUs, on a small card and on a large cluster, with models of the published shapes."""

import json

import pytest
from huggingface_hub import constants

from raycap.job.spec.bundled import BUNDLED
from raycap.job.spec.files import read_job
from tests.estimating.conftest import CONFIGS, FLAN_T5_XL, GB, GEMMA_4B, VICUNA_7B, node


def qwen(width, inner, layers, heads, tower_width, tower_inner, depth):
    text = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    tower = {"hidden_size": tower_width, "intermediate_size": tower_inner, "depth": depth}
    return {
        "model_type": "qwen3_vl",
        "text_config": text | {"num_attention_heads": heads, "num_key_value_heads": 8},
        "vision_config": tower | {"out_hidden_size": width},
    }


LLAMA_8B = VICUNA_7B | {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
DEBERTA = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 48, "num_attention_heads": 16}
MEDSIGLIP = GEMMA_4B["vision_config"] | {"image_size": 448, "vision_use_head": True}
CNNS = "efficientnet_b0.ra_in1k", "densenet121.tv_in1k", "convnext_tiny.fb_in1k"
HUB = {
    "Salesforce/instructblip-flan-t5-xl": CONFIGS["xl"],
    "google/medgemma-4b-it": GEMMA_4B,
    "google/flan-t5-large": FLAN_T5_XL | {"d_model": 1024, "d_ff": 2816, "num_heads": 16},
    "llava-hf/llava-1.5-7b-hf": {"model_type": "llava"},
    "HuggingFaceM4/idefics2-8b": {"model_type": "idefics2"},
    "meta-llama/Meta-Llama-3.1-8B-Instruct": LLAMA_8B,
    "GanjinZero/biobart-v2-large": {"model_type": "bart"},
    "ncbi/MedCPT-Query-Encoder": {"model_type": "bert"},
    "sentence-transformers/all-MiniLM-L6-v2": {"model_type": "bert"},
    "microsoft/deberta-xlarge-mnli": {"model_type": "deberta", **DEBERTA},
    "google/siglip-base-patch16-224": {"model_type": "siglip"},
    "google/medsiglip-448": {"model_type": "siglip", "vision_config": MEDSIGLIP},
    "Qwen/Qwen3-VL-8B-Instruct": qwen(4096, 12288, 36, 32, 1152, 4304, 27),
    "Qwen/Qwen3-VL-2B-Instruct": qwen(2048, 6144, 28, 16, 1024, 4096, 24),
    **{f"timm/{name}": {"architecture": name.split(".")[0]} for name in CNNS},
}
JOBS = [
    str(file.relative_to(BUNDLED).with_suffix(""))
    for file in sorted(BUNDLED.rglob("*.yaml"))
    if file.parent.name != "parts" and read_job(file).get("device") != "cpu"
]


@pytest.fixture
def published(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    for name, config in HUB.items():
        repository = tmp_path / "cache" / f"models--{name.replace('/', '--')}"
        (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text(snapshot.name)
        (snapshot / "config.json").write_text(json.dumps(config))
        (snapshot / "model.safetensors").touch()


@pytest.mark.parametrize(("size", "cards"), [(24, 1), (80, 64)])
@pytest.mark.parametrize("job", JOBS)
def test_every_step_fits_and_a_training_has_no_more_workers_than_images(dry_run, published, job, size, cards):
    """MedCLIP and the Mixer's metric models have no stand-in here, so those are not counted."""
    plan, written = dry_run(job, *[node(64, 1000, min(cards, 8), size)] * -(-cards // 8)), read_job(job)
    assert plan["runnable"] or "reranker" in job or "mixer" in job
    estimated = [step for step in plan["steps"] if step["estimate"]]
    assert estimated
    for step in estimated:
        assert (step["fits"], step["notes"]) == (True, []), step["name"]
        assert (step["estimate"]["gpu_memory"] or 0) < size * GB
        if batch := written["steps"].get(step["name"], {}).get("train", {}).get("batch_size"):
            assert 1 <= int(step["on"].split()[0]) <= min(cards, batch)
