"""The GPU's way of decoding, on the CPU: torchvision's libjpeg stands in for nvJPEG. Pillow is the oracle."""

from contextlib import suppress
from io import BytesIO

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import decode, fitted_shape
from raycap.corpus.images.plain_jpeg import plain_jpeg_channels
from raycap.corpus.phantoms import draw_phantom
from raycap.models import resizing
from raycap.pipeline import gpu_decoder
from raycap.pipeline.pictures import Packer
from raycap.steps.images.decode import Decode
from tests.pipeline.kinds import notes, run_steps, sums_of
from tests.pipeline.test_worker import GPU, on_own_machine

CPU = torch.device("cpu")


def saved(image, kind="JPEG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def picture(seed, mode="L", size=(90, 70)):
    image = draw_phantom(np.random.default_rng(seed)).image.convert("L").resize(size)
    return image if mode == "L" else Image.merge("RGB", [image, image.rotate(5), image]).convert(mode)


def mixed_files():
    turned = Image.Exif()
    turned[0x0112] = 6
    plain = [saved(picture(seed, size=(40 + 37 * seed, 150 - 9 * seed))) for seed in range(5)]
    plain += [saved(picture(seed, "RGB"), subsampling=seed) for seed in range(3)]
    plain += [saved(picture(1), optimize=True), saved(picture(2), restart_marker_rows=1)]
    unusual = [
        saved(picture(0), progressive=True),
        saved(picture(1), exif=turned),
        saved(picture(2, "CMYK")),
        saved(picture(3, "RGB"), keep_rgb=True),
        saved(picture(4), "PNG"),
        saved(picture(5, "RGB"), "PNG"),
    ]
    return plain, unusual


def packed(files, fit="stretch", size=32):
    feed = Decode(use="decode", size=size, shape=fit).stage(None)
    packer = Packer(feed, "image", for_gpu=True)
    return packer.packed(
        list(map(str, range(len(files)))), [packer.decoded([each], bytes) for each in files]
    ), feed


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 200), st.integers(1, 200)), min_size=1, max_size=5),
    st.sampled_from(["stretch", "pad", "shrink"]),
    st.sampled_from([1, 3]),
    st.sampled_from([2**12, 2**26]),
)
def test_a_batch_of_any_sizes_is_resized_as_pillow_does_it(sides, fit, channels, at_once):
    """The noise leaves room for overshoot, which Pillow clips after whichever axis it takes first."""
    rng = np.random.default_rng(len(sides))
    noise = [rng.integers(64, 192, (height, width, channels), np.uint8) for width, height in sides]
    files = [saved(Image.fromarray(each[..., 0] if channels == 1 else each), "PNG") for each in noise]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resizing, "_VALUES_AT_ONCE", at_once)
        shapes = [fitted_shape(*side, 32, fit) for side in sides]
        ours = resizing.squared([torch.tensor(each).permute(2, 0, 1) for each in noise], shapes, 32).numpy()
    off = np.abs(ours.astype(int) - np.stack([decode(file, 32, fit) for file in files]))
    assert off.mean((1, 2, 3)).max() < 0.5


@pytest.mark.parametrize("fit", ["stretch", "pad", "shrink"])
def test_either_path_gives_the_same_picture_and_only_plain_files_are_left_to_the_gpu(fit):
    plain, unusual = mixed_files()
    pictures, feed = packed(files := unusual[:3] + plain + unusual[3:], fit, 64)
    assert pictures.jpegs.rows == list(range(3, 3 + len(plain)))
    assert [(len(rows), each.shape[-1]) for rows, each in pictures.planes] == [(3, 1), (3, 3)]
    expected = np.stack([decode(file, 64, fit) for file in files])
    assert np.array_equal(pictures.pixels(feed), expected)
    on_gpu = gpu_decoder.GpuDecoder(CPU).pixels(pictures, feed)
    assert torch.is_tensor(on_gpu)
    assert np.abs(on_gpu.numpy().astype(int) - expected).mean((1, 2, 3)).max() < 0.5


def test_no_file_that_pillow_rejects_is_left_to_the_gpu():
    rng, verdicts = np.random.default_rng(0), []
    for file in mixed_files()[0] * 300:
        broken = bytearray(file)
        for place in rng.integers(0, rng.choice([650, len(file)]), rng.integers(1, 4)):
            broken[place % len(file)] = rng.choice([0, 255, rng.integers(256)])
        broken = bytes(broken[: rng.integers(len(file))] if rng.random() < 0.1 else broken)
        is_read = False
        with suppress(Unreadable):
            is_read = decode(broken, 16) is not None
        verdicts.append((plain_jpeg_channels(broken) is not None, is_read))
    assert set(verdicts) == {(True, True), (False, True), (False, False)}


@pytest.mark.parametrize("fault", ["refuses", "darkens", "stripes colour"])
def test_what_the_gpu_refuses_or_gets_wrong_is_decoded_on_the_host(monkeypatch, caplog, fault):
    (pictures, feed), real = packed(files := mixed_files()[0]), torchvision.io.decode_jpeg
    expected, decoder = np.stack([decode(file, 32) for file in files]), gpu_decoder.GpuDecoder(CPU)

    def faulty(*given):
        if fault == "refuses":
            raise RuntimeError("nvjpegDecodeBatched failed: 4")
        images = real(*given)
        for each in images:
            if fault == "darkens":
                each //= 2
            elif len(each) == 3:
                each[0, :, torch.arange(each.shape[2]) % 8 < 4] = 255
        return images

    monkeypatch.setattr(torchvision.io, "decode_jpeg", faulty)
    for _ in range(3):
        assert np.abs(np.asarray(decoder.pixels(pictures, feed)).astype(int) - expected).mean() < 0.05
    assert decoder.is_sound == (fault == "stripes colour")
    assert caplog.text.count("Decoding on CPUs") == (not decoder.is_sound)


def test_a_gpus_worker_hands_its_model_tensors(tmp_path, summing, log, monkeypatch):
    monkeypatch.setattr(gpu_decoder, "worker_gpu", lambda: CPU)
    (folder := tmp_path / "images").mkdir()
    for number in range(30):
        (folder / f"{number}.jpg").write_bytes(saved(picture(number)) if number % 7 else b"")
    rows = run_steps(folder, tmp_path, [summing(tensors=True, size=5)], GPU, on_own_machine(), shard_size=3)
    assert rows == pytest.approx(sums_of(folder), abs=0.1 * 16 * 16 * 3)
    assert {each["type"] for each in notes(log, "batch")} == {"Tensor"}


def test_real_jpeg_files_are_plain_and_within_half_a_grey_level(shared, monkeypatch):
    again, by_pillow = [], gpu_decoder._by_pillow
    monkeypatch.setattr(gpu_decoder, "_by_pillow", lambda *given: again.extend(given[0]) or by_pillow(*given))
    monkeypatch.setattr(gpu_decoder.GpuDecoder, "_check", lambda *given: None)
    files = [each.read_bytes() for each in sorted((shared / "data/roco-sample/test").iterdir())[:64]]
    pictures, feed = packed(files, size=224)
    assert len(pictures.jpegs.rows) > 0.9 * len(files)
    on_gpu = gpu_decoder.GpuDecoder(CPU).pixels(pictures, feed).numpy().astype(int)
    assert np.abs(on_gpu - np.stack([decode(file, 224) for file in files])).mean((1, 2, 3)).max() < 0.5
    assert len(again) < 0.1 * len(files)
