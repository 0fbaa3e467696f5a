import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageOps

from raycap.corpus.images import basics
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import decode

RAMP = np.tile(np.arange(256, dtype=np.uint8), (256, 1))


def encoded(image, kind="PNG", **options):
    content = io.BytesIO()
    image.save(content, kind, **options)
    return content.getvalue()


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "PNG"), ("P", "PNG"), ("LA", "PNG"), ("RGBA", "PNG"), ("CMYK", "TIFF")]
)
def test_every_mode_gives_the_same_rgb(mode, kind):
    pixels = decode(encoded(Image.fromarray(RAMP).convert(mode), kind), 256)
    assert pixels.dtype == np.uint8
    assert np.array_equal(pixels, np.dstack([RAMP] * 3))


@pytest.mark.parametrize("top", [4095, 65535])
@pytest.mark.parametrize(("order", "kind"), [("<u2", "PNG"), (">u2", "TIFF"), ("<f4", "TIFF")])
def test_deep_images_are_scaled_and_not_clipped(top, order, kind):
    deep = (RAMP / 255 * top).round().astype(order)
    assert np.array_equal(decode(encoded(Image.fromarray(deep), kind), 256)[..., 0], RAMP)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(decode(encoded(Image.fromarray(RAMP), exif=exif), 256)[..., 0], np.rot90(RAMP, -1))


def test_padding_keeps_the_aspect_ratio():
    rows = decode(encoded(Image.new("L", (64, 16), 200)), 32, "pad")[:, 0, 0]
    assert rows.tolist() == [0] * 12 + [200] * 8 + [0] * 12


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "empty file"),
        (b"<html>", "not a JPEG"),
        (encoded(Image.fromarray(RAMP), "JPEG")[:900], "damaged"),
    ],
)
def test_a_bad_file_has_a_reason(content, reason):
    with pytest.raises(Unreadable, match=reason):
        decode(content, 32)


def test_too_many_pixels_are_refused(monkeypatch):
    monkeypatch.setattr(basics, "MAX_PIXELS", 1000)
    with pytest.raises(Unreadable, match="more than 1,000 pixels"):
        decode(encoded(Image.fromarray(RAMP)), 32)


@pytest.mark.parametrize("fit", ["stretch", "pad", "shrink"])
@pytest.mark.parametrize("turn", [1, 6])
def test_a_draft_stays_close_to_the_full_decode(fit, turn):
    exif = Image.Exif()
    exif[0x0112] = turn
    blobs = np.random.default_rng(0).integers(40, 256, (9, 12), np.uint8)
    photo = Image.fromarray(blobs).resize((1003, 701), Image.Resampling.BICUBIC)
    content = encoded(photo, "JPEG", exif=exif)
    full, drafted = decode(content, 112, fit), decode(content, 112, fit, draft=True)
    assert 0 < np.abs(full.astype(int) - drafted).mean() < 2
    assert np.array_equal(full == 0, drafted == 0)
    assert np.array_equal(decode(content, 512, fit), decode(content, 512, fit, draft=True))
    assert np.array_equal(decode(encoded(photo), 112, fit), decode(encoded(photo), 112, fit, draft=True))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("turn", range(1, 9))
def test_every_orientation_equals_pillows_own_steps(kind, turn):
    exif = Image.Exif()
    exif[0x0112] = turn
    noise = np.random.default_rng(turn).integers(0, 256, (20, 40, 3), np.uint8)
    content = encoded(Image.fromarray(noise), kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert np.array_equal(decode(content, 32, "pad"), ImageOps.pad(upright, (32, 32)))


def test_a_deep_tiff_in_which_0_is_white_is_inverted():
    content = encoded(Image.fromarray(RAMP.astype("<u2") * 257), "TIFF")
    black_is_0 = struct.pack("<HHIH", 262, 3, 1, 1)
    white = content.replace(black_is_0, black_is_0[:-2] + bytes(2))
    assert np.array_equal(decode(white, 256)[..., 0], 255 - RAMP)


def test_a_tiff_with_packed_12_bits():
    content = bytes.fromhex("".join(f"{16 * level:03x}" for level in RAMP.ravel().tolist()))
    tags = {256: 256, 257: 256, 258: 12, 259: 1, 262: 1, 273: 110, 278: 256, 279: len(content)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    tiff = b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + content
    assert np.array_equal(decode(tiff, 256)[..., 0], RAMP)
