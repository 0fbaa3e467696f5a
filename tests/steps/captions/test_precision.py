"""What bf16 and 4-bit weights must not lose between training, going on, and serving."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import raycap
from raycap.corpus.phantoms import write_phantoms
from raycap.errors import InputError
from raycap.steps.captions import caption
from raycap.steps.captions.train_captioner import TrainCaptioner
from raycap.training.loop import Loop

BRIEFLY = {"epochs": 1, "batch_size": 4}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_phantoms(folder := tmp_path_factory.mktemp("few"), {"train": 8, "valid": 4, "test": 2})
    return folder


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    monkeypatch.setattr("raycap.api.run.write_report", lambda *arguments, **options: None)


def job_of(data, model, recipe=None, **shared):
    """A LoRA captioner. With `recipe`, a second one goes on from it, at a rate too low to change it."""
    shared = {"use": "train_captioner", "features": "vision", "precision": "bf16"} | shared
    steps = {
        "pixels": {"use": "decode", "size": 32},
        "base": {"use": "instructblip", "model": model.name},
        "vision": {"use": "vision_tokens", "model": "base", "images": "pixels"},
        "first": shared | {"train": BRIEFLY | {"learning_rate": 2e-4}},
    }
    if recipe:
        still = BRIEFLY | {"learning_rate": 1e-30}
        steps["second"] = shared | {"model": "first", "recipe": recipe, "train": still}
    steps["captions"] = {
        "use": "caption",
        "model": list(steps)[-1],
        "features": "vision",
        "precision": shared["precision"],
        "max_tokens": 6,
    }
    return {"data": str(data), "device": "cpu", "score_on": ["test"], "steps": steps}


@pytest.fixture
def models(monkeypatch, direct):
    """Each training's loop as it ended, and each model that was served."""
    loops, served, run, serve = [], [], Loop.run, caption.served
    monkeypatch.setattr(Loop, "run", lambda self, *given: loops.append(self) or run(self, *given))
    monkeypatch.setattr(caption, "served", lambda *given: served.append(serve(*given)) or served[-1])
    return loops, served


@torch.no_grad()
def token_losses(model, loop):
    rows = range(len(loop.valid.targets))
    return model.eval()(**loop.objective.collate(loop.valid.fetch(rows), loop.valid.targets))


@pytest.mark.parametrize("quantize", [None, "nf4"])
@pytest.mark.parametrize("language", ["t5", "llama"])
def test_adapters_are_gone_on_from_and_served_as_they_were_validated(
    data, tiny, tmp_path, models, language, quantize
):
    if quantize:
        pytest.importorskip("bitsandbytes")
    raycap.run(job_of(data, tiny[language], "lora", quantize=quantize), out=tmp_path, progress=False)
    (first, second), (served,) = models
    validated = token_losses(first.objective.model, first)
    assert torch.equal(token_losses(second.objective.model, first), validated)
    torch.testing.assert_close(token_losses(served, first), validated, rtol=1e-6, atol=0)
    whole = [name for name, _ in served.named_parameters() if name.endswith((".q.weight", ".q_proj.weight"))]
    assert bool(whole) != bool(quantize)


def test_caption_rounds_a_base_or_trained_model_to_4_bits_and_keeps_its_adapters(
    data, tiny, tmp_path, models
):
    pytest.importorskip("bitsandbytes")
    job = job_of(data, tiny["llama"], precision="fp32")
    rounded = job["steps"]["captions"] | {"quantize": "nf4"}
    job["steps"] |= {"rounded": rounded, "rounded_base": rounded | {"model": "base"}}
    raycap.run(job | {"submit": {"captions": "rounded"}}, out=tmp_path, progress=False)
    (loop,), served = models
    layers = [model.language_model.model.layers[0].mlp.up_proj for model in served]
    kinds = [(type(each).__name__, getattr(each, "is_adapted", False)) for each in layers]
    assert sorted(kinds) == [("Linear", False), ("Nf4Linear", False), ("Nf4Linear", True)]
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for name, weight in loop.objective.model.language_model.named_parameters():
        if name.endswith("base_layer.weight"):
            packed = quantize_4bit(weight.detach().bfloat16(), blocksize=64, quant_type="nf4")
            weight.data = dequantize_4bit(*packed).float()
    found = token_losses(served[kinds.index(("Nf4Linear", True))], loop)
    torch.testing.assert_close(found, token_losses(loop.objective.model, loop), rtol=1e-2, atol=0)


def test_a_layer_that_is_trained_next_starts_from_the_unrounded_sum(data, tiny, tmp_path, direct):
    raycap.run(job_of(data, tiny["t5"], "full"), out=tmp_path, progress=False)
    steps = json.loads((tmp_path / "run.json").read_text())["steps"]
    first, second = (
        load_file(tmp_path / "steps" / steps[name]["fit"] / "weights.safetensors")
        for name in ("first", "second")
    )
    layer = "language_model.decoder.block.1.layer.0.SelfAttention.v"
    change = 2 * first[f"{layer}.lora_B.default.weight"] @ first[f"{layer}.lora_A.default.weight"]
    published = load_file(Path(tiny["t5"].name, "model.safetensors"))[f"{layer}.weight"]
    assert change.abs().mean() > 1e-5
    torch.testing.assert_close(second[f"{layer}.weight"], published + change, rtol=0, atol=2e-7)
    torch.testing.assert_close(second["query_tokens"], first["query_tokens"], rtol=0, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_four_bit_layer_multiplies_and_passes_gradients_as_its_dequantised_weights_do(dtype):
    four_bits = pytest.importorskip("bitsandbytes.functional")
    from raycap.captions.nf4_linear import Nf4Linear
    from raycap.models.devices import Device

    torch.manual_seed(0)
    plain, device = torch.nn.Linear(128, 192).to(dtype), Device(torch.device("cpu"), dtype)
    layer = device.serve(Nf4Linear(plain, device))
    rounded = four_bits.dequantize_nf4(
        *four_bits.quantize_nf4(plain.weight.detach().bfloat16(), blocksize=64)
    )
    assert sum(each.nbytes for each in layer.buffers()) == plain.weight.numel() * 4.5 / 8
    for rows in (1, 7):
        inputs = torch.randn(rows, 128, dtype=dtype, requires_grad=True)
        outputs = layer(inputs), torch.nn.functional.linear(inputs, rounded.to(dtype), plain.bias)
        torch.testing.assert_close(*outputs, rtol=0.02, atol=0.02)
        gradients = [torch.autograd.grad(each.sum(), inputs) for each in outputs]
        torch.testing.assert_close(*gradients, rtol=0.02, atol=0.02)


def is_mapped(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return ".safetensors" in line
    return False


def test_a_model_is_only_mapped_from_its_files_until_it_is_sharded(data, tiny, tmp_path, direct, monkeypatch):
    held, start = [], Loop.__init__

    def watched(loop, objective, *rest):
        held.append([name for name, each in objective.named_parameters() if not is_mapped(each)])
        start(loop, objective, *rest)

    monkeypatch.setattr(Loop, "__init__", watched)
    raycap.run(job_of(data, tiny["t5"], "bridge"), out=tmp_path, progress=False)
    assert [name for name in held[0] if "lora_" not in name] == held[1] == []


@pytest.mark.parametrize(
    ("precision", "owner", "again"),
    [
        ("bf16", TrainCaptioner, ["first", "captions", "captions:score"]),
        ("bf16", caption.Caption, ["captions", "captions:score"]),
        ("auto", TrainCaptioner, []),
    ],
)
def test_only_what_bf16_spoilt_is_computed_again(
    data, tiny, tmp_path, direct, monkeypatch, precision, owner, again
):
    job = job_of(data, tiny["t5"], precision=precision)
    with monkeypatch.context() as earlier:
        for step in (owner, caption.Caption):
            earlier.setattr(step, "corrections", ())
        raycap.run(job, out=tmp_path, progress=False)
    assert raycap.run(job, out=tmp_path, progress=False)["computed"] == again


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"first.quantize": "nf4", "first.recipe": "full"}, "4-bit weights cannot be trained"),
        ({"first.quantize": "nf4"}, "set `quantize: nf4` here too"),
    ],
)
def test_four_bit_weights_are_never_trained_or_silently_dropped(data, tiny, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        raycap.run(job_of(data, tiny["t5"], "lora"), out=tmp_path, overrides=overrides)


@pytest.mark.parametrize(("in_hardware", "expected"), [(True, "bf16"), (False, "fp32")])
def test_native_takes_bf16_only_on_a_cpu_that_has_it(
    data, tiny, tmp_path, direct, monkeypatch, in_hardware, expected
):
    monkeypatch.setattr("raycap.models.devices.has_bf16", lambda: in_hardware)
    raycap.run(job_of(data, tiny["t5"], precision="native"), out=tmp_path, progress=False)
    steps = json.loads((tmp_path / "run.json").read_text())["steps"]
    results = steps["first"]["fit"], steps["captions"]["rows"]["test"], steps["vision"]["rows"]["test"]
    noted = [
        [each.suffix[1:] for each in (tmp_path / "steps" / name).glob("precision.*")] for name in results
    ]
    assert noted == [[expected], [expected], ["fp32"]]


def test_int8_is_a_result_of_its_own_which_says_so_and_training_refuses_it(models, data, tiny, tmp_path):
    job = job_of(data, tiny["t5"], precision="fp32")
    del job["steps"]["first"]
    job["steps"]["captions"]["model"] = "base"

    def results(**overrides):
        raycap.run(job, out=tmp_path, overrides=overrides)
        steps = json.loads((tmp_path / "run.json").read_text())["steps"]
        return [tmp_path / "steps" / steps[name]["rows"]["test"] for name in ("vision", "captions")]

    exact, rounded = results(), results(**{"vision.precision": "int8", "captions.precision": "int8"})
    assert not set(exact) & set(rounded)
    assert all((folder / "precision.int8").exists() for folder in rounded)
    assert type(models[1][-1].language_model.lm_head).__name__ == "Int8Linear"
    with pytest.raises(InputError, match="precision"):
        raycap.run(job_of(data, tiny["t5"], precision="int8"), out=tmp_path)


@pytest.mark.parametrize("change", [{"precision": "fp8"}, {"quantize": "int8"}])
def test_a_trained_captioner_captions_with_one_byte_a_weight(models, data, tiny, tmp_path, change):
    job = job_of(data, tiny["t5"], precision="fp32")
    job["steps"]["captions"] |= change
    job["steps"]["vision"]["precision"] = change.get("precision", "fp32")
    raycap.run(job, out=tmp_path, progress=False)
    layer = models[1][-1].language_model.decoder.block[0].layer[0].SelfAttention.q
    assert layer.packed.nbytes == layer.in_features * layer.out_features
