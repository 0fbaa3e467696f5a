"""Files that are easy to get wrong. Each holds one ramp, so the right picture is known."""

import io

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image, PngImagePlugin
from pydicom import uid

import raycap
from raycap.corpus.images.signatures import holds_no_pixels
from raycap.corpus.layouts.discover import open_images
from tests.corpus.images.test_dicom import RAMP, SAMPLES, dicom, grey, item
from tests.corpus.saving import saved, zipped

TWELVE = np.rint(RAMP / 255 * 4095).astype(np.uint16)
WINDOW = {"WindowCenter": 2048, "WindowWidth": 4096}


def rewritten(content, change, **options):
    data = pydicom.dcmread(io.BytesIO(content))
    change(data)
    pydicom.dcmwrite(file := io.BytesIO(), data, **options)
    return file.getvalue()


def table(entries, bits, first=0):
    (made,) = item()
    made.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries), first, bits])
    made.add_new("LUTData", "OW", np.asarray(entries, "<u2").tobytes())
    return [made]


def floats(values, **fields):
    def change(data):
        del data.PixelData, data.BitsStored, data.HighBit, data.PixelRepresentation
        data.BitsAllocated = 8 * values.itemsize
        setattr(data, "FloatPixelData" if values.itemsize == 4 else "DoubleFloatPixelData", values.tobytes())

    return rewritten(dicom(RAMP, **fields), change)


def bare(content):
    """With no preamble and no file meta."""
    return content[144 + int.from_bytes(content[140:144], "little") :]


def without_pixels(kind=uid.BasicTextSRStorage):
    (data,) = item(SOPClassUID=kind, SOPInstanceUID="1.2.3", Modality="SR", PatientName="Zebedee")
    pydicom.dcmwrite(
        file := io.BytesIO(), data, implicit_vr=True, little_endian=True, enforce_file_format=True
    )
    return file.getvalue()


def picture(values, kind, **options):
    Image.fromarray(values).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def with_notes():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("Comment", "<item/>" * 200_000, zip=True)
    return picture(RAMP, "PNG", pnginfo=notes)


RAMPS = {
    "12 bits in a table of 16": lambda: dicom(TWELVE, VOILUTSequence=table(range(4096), 16)),
    "10 bits in a table of 16, as a negative": lambda: dicom(
        1023 - TWELVE // 4, "MONOCHROME1", VOILUTSequence=table(range(1024), 16)
    ),
    "a table that starts below 0": lambda: dicom(
        RAMP.astype(np.int16) - 100, VOILUTSequence=table(range(256), 8, -100)
    ),
    "inverse": lambda: dicom(4095 - TWELVE, PresentationLUTShape="INVERSE", **WINDOW),
    "inverse twice": lambda: dicom(4095 - TWELVE, "MONOCHROME1", PresentationLUTShape="INVERSE", **WINDOW),
    "floats": lambda: floats(RAMP / np.float32(255), WindowCenter=0.5, WindowWidth=1),
    "doubles": lambda: floats(RAMP / 255e3 + 7, WindowCenter=7.0005, WindowWidth=0.001),
    "a fine rescale": lambda: dicom(
        RAMP.astype(np.uint16), RescaleSlope=0.01, RescaleIntercept=0, WindowCenter=1.275, WindowWidth=2.55
    ),
    "bare and implicit": lambda: bare(dicom(TWELVE, syntax=uid.ImplicitVRLittleEndian)),
    "bare and explicit": lambda: bare(dicom(TWELVE)),
    "file meta and no preamble": lambda: dicom(TWELVE)[132:],
    "HTJ2K": lambda: dicom(
        TWELVE, syntax=uid.HTJ2KLossless, frame=imagecodecs.htj2k_encode(TWELVE, reversible=True)
    ),
    "a PNG with large metadata": with_notes,
}


@pytest.mark.parametrize("name", RAMPS)
def test_each_gives_the_ramp(name, tmp_path):
    pixels = raycap.read_image(saved(tmp_path, {"file": RAMPS[name]()}) / "file")
    assert pixels.dtype == np.uint8 and np.array_equal(pixels, RAMP)


@pytest.mark.parametrize("ends", [(-2000, -1900), (-1900, -2000)])
def test_a_range_of_padding_is_left_out_of_the_scale(ends):
    values = RAMP.astype(np.int16)
    values[:3] = [[-2000], [-1950], [-1900]]
    pixels = grey(dicom(values, PixelPaddingValue=ends[0], PixelPaddingRangeLimit=ends[1]))
    assert not pixels[:3].any() and np.array_equal(pixels[3:], RAMP[3:])


def test_jpeg_2000_that_pillow_cannot_read():
    assert np.ptp(raycap.read_image(SAMPLES / "GDCMJ2K_TextGBR.dcm")) == 255


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (lambda: dicom(RAMP, syntax=uid.MPEG2MPML, frame=b"film"), "unsupported: a DICOM compression"),
        (lambda: dicom(RAMP, PhotometricInterpretation="HSV"), "unsupported: DICOM colours"),
        (lambda: imagecodecs.jpeg8_encode(TWELVE, bitspersample=12), "unsupported: a JPEG of more than 8"),
        (lambda: imagecodecs.tiff_encode(RAMP.astype(np.float64)), "unsupported: a TIFF"),
        (lambda: picture(RAMP, "GIF"), "not a JPEG, PNG"),
        (lambda: picture(RAMP, "JPEG")[:-20], "damaged image: image file is truncated"),
        (lambda: dicom(TWELVE)[:-500], "damaged DICOM"),
        (without_pixels, "a DICOM object with no pixels"),
    ],
)
def test_what_is_only_unsupported_is_not_called_damaged(content, reason, tmp_path):
    with pytest.raises(raycap.InputError, match=f"file: {reason}"):
        raycap.read_image(saved(tmp_path, {"file": content()}) / "file")


def test_read_image_keeps_colour_and_names_what_it_cannot_open(tmp_path):
    colours = np.dstack([RAMP, 255 - RAMP, 0 * RAMP])
    assert np.array_equal(
        raycap.read_image(saved(tmp_path, {"a.png": picture(colours, "PNG")}) / "a.png"), colours
    )
    for place in (tmp_path / "gone.png", tmp_path):
        with pytest.raises(raycap.InputError, match=place.name):
            raycap.read_image(place)


@pytest.mark.parametrize("pack", [False, True])
def test_a_listing_finds_bare_files_and_counts_objects_with_no_pixels(tmp_path, pack):
    files = {"IM1": dicom(TWELVE), "IM2": RAMPS["bare and implicit"](), "IM3": RAMPS["bare and explicit"]()}
    files |= {"SR1": without_pixels(), "plan.dcm": without_pixels(uid.RTPlanStorage)}
    # Of a maker's own class, which may or may not hold an image.
    files |= {
        "IM4": dicom(TWELVE, SOPClassUID="1.2.840.113619.4.30"),
        "raw": without_pixels("1.2.840.113619.4.30"),
    }
    corpus = open_images(saved(tmp_path, {"all.zip": zipped(files)} if pack else files))
    assert corpus.splits["new"].ids == ["IM1", "IM2", "IM3", "IM4"] and not corpus.splits["new"].unlisted
    assert "Passed over 3 DICOM objects with no pixels" in corpus.notes[0]


def test_no_class_of_images_is_passed_over():
    classes = [each for each in vars(uid).values() if isinstance(each, uid.UID) and each.type == "SOP Class"]
    passed_over = {each.name for each in classes if holds_no_pixels(without_pixels(each))}
    kept = {each.name for each in classes if "Image" not in each.name} - passed_over
    assert len(passed_over) > 90 and not [name for name in passed_over if "Image Storage" in name]
    assert all(
        any(word in name for word in ("Volume", "Map", "Segmentation", "Dose", "DICOS")) for name in kept
    )
