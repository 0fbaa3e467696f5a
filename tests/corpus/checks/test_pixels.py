"""What `raycap check` says of the pixels themselves."""

import numpy as np
from PIL import Image

from raycap.corpus.checks.contact_sheet import GAP, SIDE
from tests.cli.test_commands import as_json, invoke
from tests.corpus.images.test_dicom import dicom
from tests.corpus.images.test_misread import picture, without_pixels
from tests.corpus.images.test_volumes import ct, through
from tests.corpus.saving import png, saved

LUNG = np.tile(np.linspace(-1000, -400, SIDE).astype(np.int16), (SIDE, 1))


def blank_in(report):
    return {each["subject"] for each in report["findings"] if each["kind"] == "blank"}


def test_nearly_blank_images_are_named_and_a_small_bright_object_is_not_blank(tmp_path):
    speck, finger = np.zeros((2, 100, 100), np.uint16)
    speck[:] = np.arange(100)
    speck[0, 0], finger[40:50, 40:50] = 60000, 900
    files = {
        "hot_pixel.dcm": dicom(speck),
        "white.png": picture(np.full((9, 9), 255, np.uint8), "PNG"),
        "wrong_window.dcm": ct(LUNG, WindowCenter=40, WindowWidth=80),
        "finger.dcm": dicom(finger, Modality="DX"),
        "noise.png": png(0),
        "report.dcm": without_pixels(),
    }
    report = as_json("check", saved(tmp_path, files))
    assert blank_in(report) == {"hot_pixel", "white", "wrong_window"}
    assert (report["without_pixels"], report["rejects"], report["splits"]["test"]["images"]) == (1, [], 5)
    shown = invoke("check", tmp_path).stdout
    assert f"{tmp_path}/white.png" in shown and "3 images that decode nearly blank" in shown
    assert "Passed over 1 DICOM" in shown and "No faults" not in shown
    assert blank_in(as_json("check", tmp_path, "--window", "lung")) == {"hot_pixel", "white"}


def test_the_sheet_shows_the_blank_first_and_then_what_a_job_sees(tmp_path):
    data = saved(tmp_path / "data", {"a.dcm": ct(LUNG), "b.png": b"?", "c.dcm": ct(0 * LUNG + 2000)})
    report = as_json("check", data, "--sheet", tmp_path / "new/sheet.png", "--window=-700/600")
    assert "shows 2 images" in report["notes"][-1]
    sheet = np.asarray(Image.open(tmp_path / "new/sheet.png"))[GAP : GAP + SIDE, GAP:, 0]
    assert (sheet[:, :SIDE] == 255).all()
    assert np.abs(sheet[:, SIDE + GAP : 2 * SIDE + GAP] - through(LUNG, -700, 600)).max() <= 0.501
    assert ".png" in as_json("check", data, "--sheet", tmp_path / "sheet.pdf", status=2)["error"]
    assert "soft_tissue" in as_json("check", data, "--window", "lungs", status=2)["error"]
