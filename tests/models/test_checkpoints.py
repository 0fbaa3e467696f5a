"""Checkpoints as merges and other trainers leave them. transformers and PEFT are the oracles."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import timm
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import raycap
from raycap.captions.settings import Viewing
from raycap.captions.vlm.loading import load_whole
from raycap.chat.loading import load_generator
from raycap.corpus.phantoms import write_phantoms
from raycap.errors import InputError
from raycap.models import kinds
from raycap.pretrained import resolve
from tests.matching.checkpoints import siglip
from tests.metrics.checkpoints import deberta
from tests.test_pretrained import CPU, LOADERS, TEXTS
from tests.tiny_models import save_llama, save_t5
from tests.tiny_vlms import SIDE, tiny_vlm

PIXELS = {"pixels": {"use": "decode", "size": SIDE}}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    write_phantoms(folder := tmp_path_factory.mktemp("few"), {"train": 4, "valid": 2, "test": 2})
    return folder


@pytest.fixture
def qwen(tmp_path, tmp_path_factory):
    return Path(shutil.copytree(tiny_vlm("qwen3_vl", tmp_path_factory), tmp_path / "model"))


def described(model):
    return {"captions": {"use": "describe", "images": "pixels", "model": str(model), "max_tokens": 6}}


def captioned(model):
    return {
        "base": {"use": "vlm", "model": str(model)},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels", "dtype": "float32"},
        "captions": {"use": "caption", "model": "base", "features": "vision", "max_tokens": 6, "beams": 1},
    }


def run(steps, corpus, out, **options):
    job = {"device": "cpu", "steps": PIXELS | steps}
    return raycap.run(job, data=corpus, out=out, progress=False, **options)


def captions(steps, corpus, out):
    run(steps, corpus, out)
    return (out / "captions/submission.csv").read_text()


def rewrite(folder, change, name="model.safetensors"):
    weights = {key: each.clone() for key, each in load_file(folder / name).items()}
    save_file(change(weights), folder / name, {"format": "pt"})


def lose(folder, part, name="model.safetensors"):
    rewrite(folder, lambda weights: {key: each for key, each in weights.items() if part not in key}, name)


def adapt(base, folder, kind=AutoModelForImageTextToText, **lora):
    torch.manual_seed(0)
    config = LoraConfig(**{"r": 4, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False} | lora)
    adapted = get_peft_model(kind.from_pretrained(base), config)
    for name, weight in adapted.named_parameters():
        if "modules_to_save" in name:
            weight.data += torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return folder


@pytest.mark.parametrize("steps", [described, captioned])
def test_a_merge_that_lost_the_tower_is_refused_before_any_work(direct, qwen, corpus, tmp_path, steps):
    lose(qwen, "visual")
    with pytest.raises(InputError, match=r"lacks these weights.*visual\.blocks"):
        run(steps(qwen), corpus, tmp_path / "run")
    assert not list((tmp_path / "run").rglob("decode-rows*"))
    assert "visual.blocks" in json.dumps(run(steps(qwen), corpus, tmp_path / "run", dry_run=True))


@pytest.fixture(scope="module")
def sound(tmp_path_factory, tiny):
    root = tmp_path_factory.mktemp("sound")
    deberta(root / "encoder", TEXTS)
    save_t5(root / "t5", TEXTS)
    (root / "siglip").mkdir()
    siglip(root / "siglip")
    timm.models.save_for_hf(timm.create_model("test_resnet"), root / "cnn", safe_serialization=True)
    shutil.copytree(tiny["t5"].name, root / "instructblip")
    return root


@pytest.mark.parametrize(
    ("loader", "kind", "folder", "lost"),
    [
        ("texts", kinds.TEXT, "encoder", "layer.1.output"),
        ("nli_consistency", kinds.ENTAILMENT, "encoder", "classifier"),
        ("chat", kinds.CHAT, "t5", "decoder.final_layer_norm"),
        ("rewriter", kinds.ENCODER_DECODER, "t5", "encoder.block.0"),
        ("captioner", kinds.INSTRUCTBLIP, "instructblip", "language_projection"),
        ("tower", kinds.INSTRUCTBLIP, "instructblip", "patch_embedding"),
        ("encoder", kinds.ENCODER, "siglip", "patch_embedding"),
        ("timm", kinds.BACKBONE, "siglip", "patch_embedding"),
        ("clip", kinds.IMAGE_TEXT, "siglip", "token_embedding"),
        ("timm", kinds.BACKBONE, "cnn", "layer2"),
    ],
)
def test_each_loader_and_its_preflight_name_a_missing_weight(sound, tmp_path, loader, kind, folder, lost):
    copy = shutil.copytree(sound / folder, tmp_path / "copy")
    assert kind.gaps(resolve(str(copy))) is None
    lose(copy, lost)
    with pytest.raises(InputError, match=lost):
        LOADERS[loader](resolve(str(copy)))
    assert lost in kind.gaps(resolve(str(copy)))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda key, each: (f"_orig_mod.x.{key}", each), "of other names, such as _orig_mod"),
        (lambda key, each: (key, each[1:] if "embed_tokens" in key else each), "embed_tokens.* in the shape"),
        (lambda key, each: (key.replace("q_proj.w", "q_proj.lora_A.w"), each), "holds LoRA weights"),
    ],
    ids=["renamed", "resized", "unmerged"],
)
def test_weights_of_other_names_or_shapes_are_refused(qwen, change, said):
    rewrite(qwen, lambda weights: dict(change(*pair) for pair in weights.items()))
    with pytest.raises(InputError, match=said):
        load_whole(resolve(str(qwen)), Viewing())


@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"use_dora": True, "lora_alpha": 32},
        {"use_rslora": True, "target_modules": "all-linear", "modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
    ],
    ids=["lora", "dora", "own-head", "tables"],
)
def test_an_adapter_computes_what_peft_does(tmp_path, lora):
    base = save_llama(tmp_path / "base", TEXTS)
    folder, tokens = adapt(base, tmp_path / "adapter", AutoModelForCausalLM, **lora), torch.arange(9)[None]
    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)(tokens).logits
    assert kinds.CHAT.gaps(resolve(str(folder))) is None
    ours = load_generator(resolve(str(folder)), CPU)[0]
    torch.testing.assert_close(ours(tokens).logits, theirs)
    ours.save_pretrained(tmp_path / "saved")
    assert (
        load_file(tmp_path / "saved/model.safetensors").keys() >= load_file(base / "model.safetensors").keys()
    )
    assert not torch.allclose(AutoModelForCausalLM.from_pretrained(base)(tokens).logits, theirs, atol=0.01)


@pytest.mark.parametrize("steps", [described, captioned])
def test_a_job_on_an_adapter_writes_what_the_merged_model_does(direct, qwen, corpus, tmp_path, steps):
    adapter = adapt(qwen, tmp_path / "checkpoint", target_modules=["q_proj", "v_proj", "qkv"])
    merged = shutil.copytree(qwen, tmp_path / "merged")
    joined = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(qwen), adapter)
    joined.merge_and_unload().save_pretrained(merged)
    ours, theirs, plain = (
        captions(steps(model), corpus, tmp_path / f"run-{model.name}") for model in (adapter, merged, qwen)
    )
    assert ours == theirs != plain

    raycap.export(tmp_path / "run-checkpoint", out=tmp_path / "export")
    shutil.rmtree(adapter)
    shutil.rmtree(qwen)
    raycap.predict(tmp_path / "export", corpus / "test", out=tmp_path / "new", progress=False)
    assert (tmp_path / "new/captions/submission.csv").read_text() == ours


def test_an_adapter_that_cannot_be_joined_says_why(qwen, tmp_path):
    adapter = adapt(qwen, tmp_path / "checkpoint")
    lose(adapter, "v_proj", "adapter_model.safetensors")
    assert "v_proj.lora_A" in kinds.ANY.gaps(resolve(str(adapter)))
    shutil.rmtree(qwen)
    with pytest.raises(InputError, match=r"(?s)is an adapter, and its base.*base_model_name_or_path"):
        resolve(str(adapter))


def test_a_template_that_only_the_tokenizer_has_is_used(direct, qwen, corpus, tmp_path):
    before = [captions(steps(qwen), corpus, tmp_path / steps.__name__) for steps in (described, captioned)]
    template, settings = qwen / "chat_template.jinja", qwen / "tokenizer_config.json"
    bare = json.loads(settings.read_text())
    settings.write_text(json.dumps(bare | {"chat_template": template.read_text()}))
    template.unlink()
    assert [captions(steps(qwen), corpus, tmp_path / "run") for steps in (described, captioned)] == before

    for_text = {"chat_template": "{% for turn in messages %}{{ turn.content }}{% endfor %}"}
    for left in (bare | for_text, bare):
        settings.write_text(json.dumps(left))
        with pytest.raises(InputError, match=r"chat_template\.jinja"):
            load_whole(resolve(str(qwen)), Viewing())


@pytest.mark.parametrize("is_whole", [True, False])
def test_a_stored_result_is_kept_unless_its_model_had_random_weights(
    direct, qwen, corpus, tmp_path, is_whole
):
    if not is_whole:
        lose(qwen, "visual")
    with (
        mock.patch("raycap.models.loading._require_whole"),
        mock.patch("raycap.job.execution.making.corrections_of", lambda step: ()),
    ):
        run(described(qwen), corpus, tmp_path / "run")
    with nullcontext() if is_whole else pytest.raises(InputError, match=r"visual\.blocks"):
        assert run(described(qwen), corpus, tmp_path / "run")["computed"] == []


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["lora", "full"])
def test_training_goes_on_from_an_adapter_and_the_export_holds_both(direct, qwen, corpus, tmp_path, recipe):
    steps = captioned(adapt(qwen, tmp_path / "checkpoint"))
    train = {"epochs": 1, "learning_rate": 1e-3}
    steps["captioner"] = {"use": "train_captioner", "features": "vision", "recipe": recipe, "train": train}
    steps["captions"]["model"] = "captioner"
    assert run(steps, corpus, tmp_path / "run", dry_run=True)["runnable"]
    ours = captions(steps, corpus, tmp_path / "run")
    raycap.export(tmp_path / "run", out=tmp_path / "export", models_only=True)
    assert not (tmp_path / "export/captioner/adapter_config.json").exists()
    assert captions(captioned(tmp_path / "export/captioner"), corpus, tmp_path / "again") == ours
