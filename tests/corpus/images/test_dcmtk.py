"""pydicom's own test images, against dcmtk's rendering. With `pydicom-data`, its images too."""

import shutil
import subprocess
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image

import raycap
from tests.corpus.images.test_dicom import SAMPLES

pytestmark = [
    pytest.mark.skipif(not shutil.which("dcmj2pnm"), reason="dcmtk is not installed"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]

FOLDERS = [SAMPLES, *([Path(more.origin).parent / "data"] if (more := find_spec("data_store")) else [])]
FILES = {file.stem: file for folder in FOLDERS for file in sorted(folder.glob("*.dcm"))}
# dcmtk is given another file with the same picture.
TWINS = {
    # It has no JPEG 2000.
    "MR_small_jp2klossless": "MR_small",
    "JPEG2000": "JPEG2000_UNC",
    "SC_rgb_gdcm_KY": "SC_rgb_gdcm2k_uncompressed",
    "emri_small_jpeg_2k_lossless": "emri_small",
    "examples_jpeg2k": "US1_UNCR",
    **{
        f"{name}_J2K{loss}": f"{name}_UNC{loss}"
        for name in ("693", "MR2", "RG1", "RG3", "US1")
        for loss in "IR"
    },
    # It takes a big-endian 32-bit value for two 16-bit words, which gives another picture than the twin's.
    "rtdose_expb": "rtdose",
    "rtdose_expb_1frame": "rtdose_1frame",
    # It refuses uncompressed colour of 32 bits.
    **{f"SC_rgb{order}_32bit{more}": f"SC_rgb{more}" for order in ("", "_expb") for more in ("", "_2frame")},
}
ONLY_RAYCAP = {
    **dict.fromkeys(
        ("GDCMJ2K_TextGBR", "J2K_pixelrep_mismatch", "explicit_VR-UN"), "JPEG 2000, with no twin"
    ),
    **dict.fromkeys(("gdcm-US-ALOKA-16", "gdcm-US-ALOKA-16_big"), "a segmented palette"),
    "SC_rgb_jpeg": "it says that it has explicit VRs, and has none",
}
ONLY_DCMTK = {"badVR": "its number of frames is '1A'"}


def rendered(file):
    """The middle frame, through the file's first window or table, or else from darkest to brightest."""
    data = pydicom.dcmread(file, force=True)
    frames = str(data.get("NumberOfFrames") or 1)
    options = ["-O", "+F", int(frames) // 2 + 1 if frames.isdigit() else 1]
    if shared := data.get("SharedFunctionalGroupsSequence", [{}])[0].get("FrameVOILUTSequence"):
        # dcmtk does not look for a window, or a rescale, in an enhanced file's groups.
        intercept = (
            data.SharedFunctionalGroupsSequence[0].PixelValueTransformationSequence[0].RescaleIntercept
        )
        options += ["-M", "+Ww", shared[0].WindowCenter - intercept, shared[0].WindowWidth]
    elif data.get("WindowWidth"):
        options += ["+Wi", 1]
    elif "VOILUTSequence" in data:
        options += ["+Wl", 1]
    elif data.get("BitsStored") != 8:
        options += ["+Wm"]
    is_ls = data.file_meta.get("TransferSyntaxUID") in pydicom.uid.JPEGLSTransferSyntaxes
    command = ["dcml2pnm" if is_ls else "dcmj2pnm", *options, "+opb", file]
    done = subprocess.run(list(map(str, command)), capture_output=True)
    return None if done.returncode else np.asarray(Image.open(BytesIO(done.stdout)), int)


@pytest.mark.parametrize("name", FILES)
def test_the_pictures_agree_or_the_reason_is_known(name):
    try:
        ours = raycap.read_image(FILES[name])
    except raycap.InputError:
        assert (rendered(FILES[name]) is not None) == (name in ONLY_DCMTK)
        return
    twin = TWINS.get(name, name)
    if name in ONLY_RAYCAP or twin not in FILES:
        assert rendered(FILES[name]) is None and np.ptp(ours) > 100
    else:
        # dcmtk rounds down, and converts YBR in whole numbers.
        assert np.abs(ours - rendered(FILES[twin])).max() <= 1 + ("ybr_full_unc" in name)
