"""Models that have only a config, and clusters that have only sizes."""

import json
from unittest import mock

import pytest

import raycap
from raycap.engine.cluster.hardware import Hardware
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import Cluster, Machine
from raycap.estimating.assessment import Assessment

GB = 2**30
FLAN_T5_XL = {
    "model_type": "t5",
    "vocab_size": 32128,
    "d_model": 2048,
    "d_kv": 64,
    "d_ff": 5120,
    "num_layers": 24,
    "num_heads": 32,
    "feed_forward_proj": "gated-gelu",
    "tie_word_embeddings": False,
    "is_encoder_decoder": True,
}
VICUNA_7B = {
    "model_type": "llama",
    "vocab_size": 32001,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}


def instructblip(language):
    """transformers' defaults are the published ViT-g/14 and Q-Former."""
    parts = {"vision_config": {}, "qformer_config": {"vocab_size": 30523}, "text_config": language}
    return {"model_type": "instructblip", "num_query_tokens": 32, **parts}


GEMMA_4B = {
    "model_type": "gemma3",
    "mm_tokens_per_image": 256,
    "text_config": {
        "hidden_size": 2560,
        "intermediate_size": 10240,
        "num_hidden_layers": 34,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "vocab_size": 262208,
        "sliding_window": 1024,
    },
    "vision_config": {
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "image_size": 896,
        "patch_size": 14,
        "vision_use_head": False,
    },
}
CONFIGS = {
    "gemma": GEMMA_4B,
    "xl": instructblip(FLAN_T5_XL),
    "vicuna": instructblip(VICUNA_7B),
    "t5": FLAN_T5_XL,
    "llama": VICUNA_7B,
    "gpt2": {"model_type": "gpt2", "n_layer": 1},
    "bert": {"model_type": "bert", "num_hidden_layers": 1},
    "vit": {"model_type": "vit", "num_hidden_layers": 1},
    "clip": {"model_type": "clip"},
    "efficientnet": {"architecture": "efficientnet_b0"},
    "resnet": {"architecture": "resnet18"},
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in CONFIGS}
    for name, folder in folders.items():
        (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
        (folder / "model.safetensors").touch()
    return {name: str(folder) for name, folder in folders.items()}


def node(cpus, memory, gpus=0, gpu_memory=0):
    return Machine(cpus, gpus), memory * GB, gpu_memory * GB or None


@pytest.fixture
def dry_run(phantoms, tmp_path):
    """On the given nodes, with a store that has `disk` gigabytes free."""

    def on(job, *nodes, disk=10_000, **overrides):
        hardware = [Hardware(str(number), *each) for number, each in enumerate(nodes or [node(64, 1000)])]
        with (
            mock.patch.object(Runtime, "cluster", Cluster(tuple(each.machine for each in hardware))),
            mock.patch.object(Assessment, "hardware", hardware),
            mock.patch.object(Assessment, "free_disk", disk * GB),
        ):
            options = {"data": phantoms, "out": tmp_path / "run", "overrides": overrides, "progress": False}
            plan = raycap.run(job, dry_run=True, **options)
        return plan | {"by_name": {step["name"]: step for step in plan["steps"]}}

    return on
