import io
import subprocess
import sys
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import Dataset, uid
from pydicom.encaps import encapsulate
from pydicom.pixels import apply_modality_lut, apply_windowing

from raycap.corpus.images import basics
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import decode, upright
from raycap.corpus.layouts.discover import open_images
from tests.corpus.saving import saved, zipped

PATIENT = "Zebedee^Secret"
RAMP = np.tile(np.arange(256, dtype=np.uint8), (8, 1))
DEEP = RAMP.astype(np.uint16) * 16
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"


def dicom(values, shown="MONOCHROME2", bits=None, syntax=None, frame=None, **fields):
    data = Dataset()
    data.PatientName, data.PatientID = PATIENT, "Zebedee-1"
    data.SOPClassUID = uid.SecondaryCaptureImageStorage
    data.set_pixel_data(values, shown, bits or 8 * values.itemsize)
    data.update(fields)
    if frame:
        data.PixelData = encapsulate([bytes(frame)])
    if syntax == uid.RLELossless:
        data.compress(syntax)
    elif syntax:
        data.file_meta.TransferSyntaxUID = syntax
    content = io.BytesIO()
    data.save_as(content, enforce_file_format=True)
    return content.getvalue()


def item(**fields):
    data = Dataset()
    data.update(fields)
    return [data]


def grey(content):
    return np.asarray(upright(content))


def test_without_a_window_8_bits_stay_and_more_are_stretched():
    assert np.array_equal(grey(dicom(RAMP // 2)), RAMP // 2)
    assert np.array_equal(grey(dicom(DEEP, bits=12)), RAMP)
    assert np.array_equal(grey(dicom(DEEP, RescaleSlope=-1, RescaleIntercept=0)), 255 - RAMP)
    assert decode(dicom(DEEP), 32, "pad").shape == (32, 32, 3)


def test_monochrome1_is_inverted():
    assert np.array_equal(grey(dicom(DEEP, "MONOCHROME1")), 255 - RAMP)


def test_padding_does_not_take_the_range():
    values = DEEP.astype(np.int16)
    values[0] = -30000
    assert np.array_equal(grey(dicom(values, PixelPaddingValue=-30000))[1:], RAMP[1:])


@pytest.mark.parametrize("function", ["LINEAR", "LINEAR_EXACT", "SIGMOID"])
def test_the_rescale_and_the_first_window_equal_pydicoms(function):
    window = {"WindowCenter": [40, 700], "WindowWidth": [400, 90], "VOILUTFunction": function}
    content = dicom(DEEP // 2, bits=12, RescaleSlope=2, RescaleIntercept=-1024, **window)
    data = pydicom.dcmread(io.BytesIO(content))
    # pydicom's window leads to the range of the rescaled values.
    shares = (apply_windowing(apply_modality_lut(data.pixel_array, data), data) + 1024) / (2 * 4095)
    assert np.abs(grey(content) - 255 * shares).max() <= 0.501
    assert 20 < len(np.unique(grey(content))) < 100


def test_a_voi_table_is_applied():
    table = item(LUTDescriptor=[256, 0, 16])
    table[0].add_new("LUTData", "US", [65535 - 257 * level for level in range(256)])
    assert np.array_equal(grey(dicom(RAMP, VOILUTSequence=table)), 255 - RAMP)


def test_the_middle_frame_is_shown_with_its_own_window():
    frames = np.stack([0 * DEEP, DEEP, 0 * DEEP])
    assert np.array_equal(grey(dicom(frames)), RAMP)
    windows = [item(WindowCenter=centre, WindowWidth=1) for centre in (0, 1050, 0)]
    enhanced = dicom(
        frames,
        PerFrameFunctionalGroupsSequence=[item(FrameVOILUTSequence=each)[0] for each in windows],
        SharedFunctionalGroupsSequence=item(
            PixelValueTransformationSequence=item(RescaleSlope=1, RescaleIntercept=-1000)
        ),
    )
    assert np.array_equal(grey(enhanced), np.where(DEEP > 2050, 255, 0))


ENCODERS = {
    uid.RLELossless: lambda values: None,
    uid.DeflatedExplicitVRLittleEndian: lambda values: None,
    uid.ImplicitVRLittleEndian: lambda values: None,
    uid.JPEGLosslessSV1: lambda values: imagecodecs.jpeg8_encode(
        values.view("u2"), lossless=True, bitspersample=16
    ),
    uid.JPEGLSLossless: lambda values: imagecodecs.jpegls_encode(values.view("u2")),
    uid.JPEG2000Lossless: lambda values: imagecodecs.jpeg2k_encode(
        values, codecformat="j2k", reversible=True
    ),
}


@pytest.mark.parametrize("values", [DEEP, DEEP.astype(np.int16) - 2000], ids=["unsigned", "signed"])
@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
def test_a_lossless_compression_changes_nothing(syntax, values):
    assert np.array_equal(grey(dicom(values, syntax=syntax, frame=ENCODERS[syntax](values))), RAMP)


def test_signed_12_bits_in_lossless_jpeg():
    values = DEEP.astype(np.int16) - 2048
    frame = imagecodecs.jpeg8_encode(values.view("u2") & 0xFFF, lossless=True, bitspersample=12)
    assert np.array_equal(grey(dicom(values, bits=12, syntax=uid.JPEGLosslessSV1, frame=frame)), RAMP)


@pytest.mark.parametrize(
    ("syntax", "values", "bits"), [(uid.JPEGBaseline8Bit, RAMP, 8), (uid.JPEGExtended12Bit, DEEP, 12)]
)
def test_lossy_jpeg_is_close(syntax, values, bits):
    frame = imagecodecs.jpeg8_encode(values, 98, bitspersample=bits)
    assert np.abs(grey(dicom(values, bits=bits, syntax=syntax, frame=frame)).astype(int) - RAMP).max() <= 2


@pytest.mark.parametrize(
    ("plain", "other", "tolerance"),
    [
        *(
            ("MR_small", f"MR_small_{form}", 0)
            for form in ("RLE", "bigendian", "jp2klossless", "jpeg_ls_lossless")
        ),
        ("SC_rgb_rle", "SC_rgb_jpeg_gdcm", 0),
        ("SC_rgb_rle", "SC_rgb_rle_16bit", 0),
        ("SC_rgb_rle", "SC_rgb_jpeg_dcmtk", 2),
        ("SC_rgb_rle", "SC_rgb_jls_lossy_line", 2),
        ("SC_rgb_rle", "SC_ybr_full_422_uncompressed", 2),
    ],
)
def test_files_that_other_programs_wrote(plain, other, tolerance):
    one, two = (grey((SAMPLES / f"{name}.dcm").read_bytes()).astype(int) for name in (plain, other))
    assert np.ptp(one) > 200 and np.abs(one - two).mean() <= tolerance


def test_a_palette_gives_its_colours():
    fields = {}
    for colour, levels in (("Red", RAMP[0]), ("Green", 255 - RAMP[0]), ("Blue", 0 * RAMP[0])):
        fields[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        fields[f"{colour}PaletteColorLookupTableData"] = (levels.astype("<u2") * 257).tobytes()
    assert np.array_equal(
        grey(dicom(RAMP, "PALETTE COLOR", **fields)), np.dstack([RAMP, 255 - RAMP, 0 * RAMP])
    )


def test_limits_hold_before_anything_is_decoded(monkeypatch):
    with pytest.raises(Unreadable, match="more than 80,000,000 pixels"):
        grey(dicom(RAMP, Rows=60000, Columns=60000))
    larger = imagecodecs.jpegls_encode(np.zeros((900, 900), np.uint16))
    with pytest.raises(Unreadable, match="damaged DICOM"):
        grey(dicom(DEEP, syntax=uid.JPEGLSLossless, frame=larger))
    monkeypatch.setattr(basics, "MAX_BYTES", 10**5)
    with pytest.raises(Unreadable, match="more than 100,000 bytes"):
        grey(dicom(np.zeros((900, 900), np.uint8), syntax=uid.DeflatedExplicitVRLittleEndian))


@pytest.mark.parametrize("pack", [False, True])
def test_files_with_no_ending_are_known_by_their_content(tmp_path, pack):
    files = dict.fromkeys(("s/IM0001", "s/1.2.840.7", "s/a.DCM", "DICOMDIR"), dicom(RAMP)) | {
        "README": "x" * 200
    }
    split = open_images(saved(tmp_path, {"all.zip": zipped(files)} if pack else files)).splits["new"]
    assert (set(split.ids), set(split.unlisted)) == ({"IM0001", "1.2.840.7", "a"}, {"DICOMDIR", "README"})


def test_no_damage_brings_a_patients_name_into_a_reason_a_warning_or_a_log(tmp_path):
    """In a process of its own, because pytest takes over warnings and logs."""
    rng, files = np.random.default_rng(0), {}
    text = {"WindowCenter": "1" * 14, "WindowWidth": 9, "SpecificCharacterSet": "ISO_IR 100"}
    whole = dicom(DEEP, NumberOfFrames=1, **text)
    for field in (b"1" * 14, b"ISO_IR 100", b"MONOCHROME2 ", b"1.2.840.10008.1.2.1\0"):
        assert field in whole
        files[f"field{len(files)}.dcm"] = whole.replace(field, PATIENT.encode().ljust(20)[: len(field)])
    for syntax, encode in ENCODERS.items():
        whole = np.frombuffer(dicom(DEEP, syntax=syntax, frame=encode(DEEP), **text), np.uint8)
        for _ in range(60):
            damaged = whole.copy()
            damaged[rng.integers(132, min(len(whole), 900), 3)] = rng.integers(0, 256, 3)
            files[f"{len(files)}.dcm"] = damaged.tobytes()
    script = (
        "import logging, sys; logging.basicConfig(level=logging.DEBUG)\n"
        "from raycap.corpus.checks import describe\nfrom raycap.corpus.layouts import discover\n"
        "assert 'pydicom' not in sys.modules\n"
        "print(describe.check(discover.open_corpus(sys.argv[1])))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, saved(tmp_path, files)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("damaged DICOM file") > 50
    assert "Zebedee" not in done.stdout + done.stderr
    assert "Warning" not in done.stderr
