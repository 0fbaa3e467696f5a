"""The paths that only a GPU takes, against the CPU's."""

import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.common.taggers import draw_taggers, tagger
from raycap.concepts.taggers.multilabel import Scorer
from raycap.corpus.images.decode import decode
from raycap.decoding import cuda_graphs, t5_graphed
from raycap.decoding.decoder_only import stepper as decoder_only
from raycap.decoding.decoder_only.layers import fuse_decoder
from raycap.decoding.generators import stepper_for
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.decoding.t5_graphed import GraphedT5Stepper
from raycap.models import resizing
from raycap.models.devices import Device
from raycap.pipeline import gpu_decoder
from raycap.pipeline.values import leaving, on_host
from raycap.training.card import Card
from tests.decoding.attention import kernel_error
from tests.decoding.decoder_only.test_steppers import KINDS, ragged, random_decoder
from tests.decoding.test_search import END, ours, prompts, random_t5, tokens_of
from tests.pipeline.test_gpu_decoder import mixed_files, packed, picture, saved
from tests.training.scenarios import SCENARIOS, build, run
from tests.training.test_loop import losses_of, plain

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture
def trained(tiny, tmp_path, monkeypatch):
    """Runs one of the training tests' scenarios on the GPU, under DeepSpeed and NCCL."""
    if os.environ["DS_ACCELERATOR"] != "cuda":
        pytest.skip("DeepSpeed uses one kind of device in a process. `make gpu` sets it.")
    for name, value in {
        "RANK": "0",
        "LOCAL_RANK": "0",
        "WORLD_SIZE": "1",
        "NCCL_SOCKET_IFNAME": "lo",
    }.items():
        monkeypatch.setenv(name, value)
    if not torch.distributed.is_initialized():
        torch.distributed.init_process_group(
            "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    models = {language: source.name for language, source in tiny.items()}
    return lambda name, precision, **more: run(
        SCENARIOS[name] | {"gpu": True, "precision": precision} | more,
        models,
        tmp_path / "-".join([name, *more]),
    )


def test_the_demo_runs_as_the_readme_gives_it(tmp_path):
    """It computes on CPUs, beside a GPU that every library can see."""
    as_a_users = {name: value for name, value in os.environ.items() if name != "DS_ACCELERATOR"}
    subprocess.run([sys.executable, "-m", "raycap", "demo"], cwd=tmp_path, env=as_a_users, check=True)
    assert (tmp_path / "runs/demo/report.html").exists()


def assert_nvjpeg_gives_pillows_pictures(files, fit="stretch"):
    (pictures, feed), decoder = packed(files, fit, 64), gpu_decoder.GpuDecoder(gpu_decoder.worker_gpu())
    pixels = decoder.pixels(pictures, feed)
    assert torch.is_tensor(pixels), "It was left to the host"
    off = np.abs(pixels.cpu().numpy().astype(int) - np.stack([decode(file, 64, fit) for file in files]))
    assert off.mean((1, 2, 3)).max() < gpu_decoder.TOLERANCE


@pytest.mark.parametrize("fit", ["stretch", "pad", "shrink"])
def test_nvjpeg_gives_pillows_grey_pictures_among_files_that_the_host_decodes(fit):
    grey = [saved(picture(seed, size=(40 + 37 * seed, 450 - 9 * seed))) for seed in range(12)]
    assert_nvjpeg_gives_pillows_pictures([*grey[:5], *mixed_files()[1], *grey[5:]], fit)


@pytest.mark.parametrize("subsampling", ["4:4:4", "4:2:2", "4:2:0"])
def test_nvjpeg_gives_pillows_colour_pictures(subsampling):
    pictures = [picture(seed, "RGB", (90 + 31 * seed, 71)) for seed in range(12)]
    assert_nvjpeg_gives_pillows_pictures([saved(each, subsampling=subsampling) for each in pictures])


def test_nvjpeg_does_not_write_over_pictures_that_wait_to_be_resized(monkeypatch):
    """Its hardware heeds no stream, and is given the memory that the last group of files has just freed."""
    files = [saved(picture(seed, size=(512, 512))) for seed in range(64)]

    def late(*given, padded=resizing._padded):
        torch.cuda._sleep(10**8)
        return padded(*given)

    monkeypatch.setattr(gpu_decoder, "_BYTES_AT_ONCE", sum(map(len, files)) // 8)
    monkeypatch.setattr(resizing, "_padded", late)
    assert_nvjpeg_gives_pillows_pictures(files)


def test_batches_that_are_all_sent_before_any_is_awaited_come_back_whole():
    device, batches = Device.choose(True), np.random.default_rng(0).integers(0, 256, (40, 2**22), np.uint8)
    arriving = [leaving(255 - device.put(each)) for each in batches]
    assert np.array_equal(np.concatenate(list(map(on_host, arriving))), 255 - batches.ravel())


@pytest.mark.parametrize(
    ("precision", "compiled", "tolerance"), [("fp32", False, 1e-4), ("bf16", True, 5e-2)]
)
def test_the_tagger_gives_the_cpus_scores(tmp_path, precision, compiled, tolerance):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 64, 64, 3), np.uint8)
    (weights,) = draw_taggers(tmp_path, 1, pixels, "test_resnet")
    expected = Scorer(tagger(weights, "test_resnet"), Device.choose(False))(pixels)
    scorer = Scorer(tagger(weights, "test_resnet"), Device.choose(True, precision), compiled)
    for _ in range(2):
        np.testing.assert_allclose(scorer(pixels), expected, atol=tolerance)


@pytest.mark.parametrize(
    "decoding", [Decoding(max_tokens=20), Decoding(sample=True, candidates=2, max_tokens=20)]
)
def test_cuda_graphs_write_the_cpus_tokens_batch_after_batch(decoding, caplog):
    model, (embeds, mask) = random_t5(3, 41, True), prompts(48)
    batches = [(embeds[:rows], mask[:rows]) for rows in (48, 48, 7)]
    expected = [tokens_of(ours(model, *batch, decoding)) for batch in batches]
    Device.choose(True, "fp32").serve(model)
    for (embeds, mask), tokens in zip(batches, expected, strict=True):
        stepper = stepper_for(model, {"inputs_embeds": embeds.cuda(), "attention_mask": mask.cuda()}, [END])
        assert tokens_of(search(stepper, decoding, range(len(mask)))) == tokens
    assert isinstance(stepper, GraphedT5Stepper)
    assert len(stepper.buffers.replays) > 1
    assert all(stepper.buffers.replays.values())
    assert t5_graphed.ATTENTION.has_kernel, caplog.text


def test_a_graph_outlives_another_that_is_dropped():
    """A long, thin product is one for which cuBLAS uses its workspace."""
    inputs = torch.ones(2**16, 64, dtype=torch.bfloat16, device="cuda")
    product = inputs.new_zeros(64, 64)
    step = partial(torch.mm, inputs.T, inputs, out=product)
    cuda_graphs.cuda_graph(step)
    replay = cuda_graphs.cuda_graph(step)
    product.zero_()
    torch.cuda.empty_cache()
    replay()
    assert (product == 2**16).all()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_fused", [False, True])
def test_a_decoder_only_models_graph_writes_the_cpus_tokens(kind, is_fused, monkeypatch):
    monkeypatch.setattr(decoder_only, "MOST_SLOTS", 8)
    model, inputs, decoding = random_decoder(kind, 1), ragged(16), Decoding(max_tokens=20)
    expected = tokens_of(search(stepper_for(model, inputs, [END]), decoding, range(16)))
    Device.choose(True, "fp32").serve(model)
    halves = fuse_decoder(model.model) if is_fused else []
    for _ in range(2):
        stepper = stepper_for(model, {name: each.cuda() for name, each in inputs.items()}, [END])
        assert tokens_of(search(stepper, decoding, range(16))) == expected
        assert stepper.slots.replays and all(stepper.slots.replays.values())
        assert decoder_only.ATTENTION.has_kernel and not any(each.failure for each in halves)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("beams", [1, 5])
def test_the_attention_kernel_gives_the_plain_result(dtype, tolerance, beams):
    assert kernel_error("cuda", dtype, beams, 64) < tolerance


@pytest.mark.parametrize(
    ("name", "precision", "tolerance"),
    [
        *(
            (name, "fp32", 1e-3)
            for name in ("stage1", "accumulated2", "llama", "tagger", "offloaded2", "offloaded3")
        ),
        *((name, "bf16", 0.05) for name in ("stage2", "recomputed_activations", "tagger")),
    ],
)
def test_training_gives_the_losses_of_a_plain_loop_on_the_cpu(trained, tiny, name, precision, tolerance):
    expected = plain(name, {language: source.name for language, source in tiny.items()})
    assert losses_of(trained(name, precision)) == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("name", ["lora2", "lora3", "lora_offloaded"])
def test_a_resumed_training_equals_an_unbroken_one(trained, name):
    resumed = trained(f"{name}_resumed", "bf16")
    assert resumed["resumed_at"] == 4
    assert losses_of(resumed) == pytest.approx(losses_of(trained(name, "bf16")), rel=0.02, abs=1e-3)


@pytest.mark.parametrize("name", ["stage2", "mixer2"])
def test_a_real_card_is_measured_and_the_first_step_is_as_without_it(trained, name):
    sized = trained(name, "fp32", card=Card(Device.choose(True).where))
    assert sized["plan"]["passes"] == 1
    assert sized["losses"][0] == pytest.approx(trained(name, "fp32")["losses"][0], rel=1e-3)


def test_a_tagger_that_is_recorded_as_a_cuda_graph_learns_as_a_plain_one(trained, monkeypatch):
    recordings, longer = [], {"train": {"epochs": 9, "learning_rate": 1e-5}}
    monkeypatch.setattr(cuda_graphs, "cuda_graph", partial(noted, cuda_graphs.cuda_graph, recordings))
    recorded = trained("shared_norm", "fp32", card=Card(Device.choose(True).where), **longer)
    assert recordings
    assert losses_of(recorded) == pytest.approx(losses_of(trained("shared_norm", "fp32", **longer)), rel=1e-2)


def noted(record, recordings, step):
    recordings.append(record(step))
    return recordings[-1]


def test_a_resumed_mixer_starts_from_exactly_the_checkpoints_state(trained):
    """Later steps may differ, since a GPU's gradients do not repeat to the last bit, and samples follow."""
    resumed = trained("mixer3_resumed", "bf16")
    assert resumed["resumed_at"] == 4
    assert resumed["restored_exactly"]
    assert resumed["losses"][:5] == pytest.approx(resumed["interrupted"], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("name", ["unrounded2", "unrounded3"])
def test_the_checkpoints_own_values_come_back_from_the_gpu_unrounded(trained, tiny, tmp_path, name):
    trained(name, "bf16")
    weights = load_file(tmp_path / name / "weights.safetensors")
    published = build(SCENARIOS[name], {"t5": tiny["t5"].name})[0].model.state_dict()
    torch.testing.assert_close(weights, {key: published[key] for key in weights}, rtol=1e-6, atol=1e-7)


def test_batch_norm_learns_from_a_last_batch_of_one_value(trained):
    assert np.isfinite(losses_of(trained("one_value", "bf16"))).all()


@pytest.mark.parametrize("name", ["lora_offloaded", "lora3"])
def test_four_bit_weights_train_nearly_as_whole_ones_do(trained, name):
    pytest.importorskip("bitsandbytes")
    four_bits, whole = (losses_of(trained(name, "bf16", **more)) for more in ({"nf4": True}, {}))
    assert four_bits == pytest.approx(whole, rel=0.1)
    assert four_bits != whole
