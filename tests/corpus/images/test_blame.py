"""Only a fault of the file is a reject."""

import errno
import gzip
import pickle
import subprocess
import sys
from unittest import mock

import imagecodecs
import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from PIL import ImageFile
from pydicom import uid

import raycap
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import upright
from raycap.corpus.tables.labels import read_captions
from raycap.corpus.tables.matrices import read_matrix
from raycap.steps.images.decode import Decode
from raycap.store.checksums import is_intact
from tests.corpus.images.test_dicom import RAMP, dicom
from tests.corpus.images.test_misread import picture
from tests.corpus.images.test_volumes import nifti
from tests.corpus.saving import png, saved

JOB = {"max_rejects": 1, "steps": {"pixels": {"use": "decode", "size": 16}}}
# Each file is decoded in a fork that may grow by only so many MiB.
UNDER_A_CAP = """
import os, pickle, resource, sys
from raycap.corpus.images import Unreadable, upright

for name, (small, large) in pickle.load(sys.stdin.buffer).items():
    upright(small)
    for spare in (0, 2, 5, 9, 14, 22, 34, 4096):
        if not os.fork():
            size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (size + spare * 2**20, -1))
            try:
                outcome = upright(large) and "read"
            except (MemoryError, Unreadable) as error:
                outcome = type(error).__name__
            os.write(1, f"{name}:{outcome}\\n".encode())
            os._exit(0)
        os.wait()
"""


def files_of(side):
    grey = np.resize(np.arange(251, dtype=np.uint8), (side, side))
    colour, deep = np.dstack([grey] * 3), grey.astype(np.uint16)
    return {
        "PNG": picture(deep, "PNG", compress_level=1),
        "JPEG": picture(colour, "JPEG", progressive=True),
        "TIFF": picture(colour, "TIFF", compression="tiff_adobe_deflate", strip_size=2**30),
        "WebP": picture(colour, "WEBP", method=0),
        "lossless WebP": picture(colour, "WEBP", method=0, quality=0, lossless=True),
        "DICOM": dicom(deep),
        "deflated": dicom(deep, syntax=uid.DeflatedExplicitVRLittleEndian),
        "JPEG-LS": dicom(deep, syntax=uid.JPEGLSLossless, frame=imagecodecs.jpegls_encode(deep)),
        "JPEG 2000": dicom(0 * deep, syntax=uid.JPEG2000Lossless, frame=imagecodecs.jpeg2k_encode(0 * deep)),
        "NIfTI": gzip.compress(nifti(body=deep[None]), 1),
    }


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")
def test_no_decoder_calls_a_sound_file_damaged_when_memory_is_really_short():
    small, large = files_of(64), files_of(1600)
    given = pickle.dumps({name: (small[name], large[name]) for name in small})
    said = subprocess.run([sys.executable, "-c", UNDER_A_CAP], input=given, capture_output=True, check=True)
    assert set(said.stdout.decode().splitlines()) == {
        f"{name}:{outcome}" for name in small for outcome in ("MemoryError", "read")
    }


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (MemoryError(), MemoryError),
        (OSError(errno.ENOMEM, "No"), MemoryError),
        (RuntimeError("Insufficient memory (case 4)"), MemoryError),
        (ImportError("libcharls"), ImportError),
        (ValueError("A bad marker"), Unreadable),
    ],
)
def test_what_a_dicom_codec_raises_is_not_lost(error, raised):
    content = dicom(RAMP, syntax=uid.JPEGLSLossless, frame=imagecodecs.jpegls_encode(RAMP))
    with mock.patch("imagecodecs.jpegls_decode", side_effect=error), pytest.raises(raised):
        upright(content)


def test_a_job_that_runs_out_of_memory_stops_and_the_next_rejects_nothing(tmp_path, direct):
    data = saved(tmp_path / "data", {"a.png": png(0), "b.dcm": dicom(RAMP)})
    with (
        mock.patch.object(ImageFile.ImageFile, "load", side_effect=MemoryError),
        pytest.raises(raycap.RaycapError, match="Ran out of memory while reading the image a"),
    ):
        raycap.run(JOB, data=data, out=tmp_path / "run")
    assert raycap.run(JOB, data=data, out=tmp_path / "run")["rejects"] == 0


@pytest.mark.parametrize("is_sound", [True, False])
def test_a_stored_reject_is_tried_again_once(tmp_path, direct, is_sound):
    data = saved(tmp_path / "data", {"a.png": png(0)[: None if is_sound else 99], "b.dcm": dicom(RAMP)})

    def run():
        outcome = raycap.run(JOB, data=data, out=tmp_path / "run")
        return outcome["computed"], outcome["rejects"]

    with (
        mock.patch.object(Decode, "corrections", Decode.corrections[:2]),
        mock.patch("raycap.corpus.images.decode.photo", side_effect=Unreadable("damaged image: ")),
    ):
        assert run() == (["pixels"], 1)
    assert run() == ((["pixels"], 0) if is_sound else ([], 1))
    assert run()[0] == []


def test_nor_is_a_table_or_a_stored_file_blamed_for_a_lack_of_memory(tmp_path):
    openpyxl.Workbook().save(tmp_path / "labels.xlsx")
    (tmp_path / "scores.parquet").touch()
    with mock.patch("openpyxl.load_workbook", side_effect=MemoryError), pytest.raises(MemoryError):
        read_captions(tmp_path / "labels.xlsx")
    with mock.patch("pyarrow.parquet.ParquetFile", side_effect=pa.ArrowMemoryError):
        with pytest.raises(MemoryError):
            is_intact("rows.parquet", b"stored before there were checksums")
        with pytest.raises(MemoryError):
            read_matrix(tmp_path / "scores.parquet")
