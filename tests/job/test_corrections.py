"""A mended fault replaces the results that it made wrong, and no others."""

import shutil

import numpy as np
import pytest
from PIL import Image

import raycap
from raycap.steps.images.decode import Decode
from tests.corpus.images.test_dicom import dicom
from tests.corpus.images.test_misread import RAMPS, TWELVE
from tests.corpus.saving import saved

JOB = {
    "keep_rows": ["pixels"],  # As the releases before the correction did.
    "steps": {
        "pixels": {"use": "decode", "size": 16},
        "tagger": {"use": "train_tagger", "images": "pixels", "backbone": "test_resnet", "pretrained": False},
        "scores": {"use": "tag", "model": "tagger", "images": "pixels", "compile": False},
    },
}
SHORT = {"tagger.train": {"epochs": 1}, "tagger.size": 64}


@pytest.mark.parametrize("negative", [False, True])
def test_only_a_split_with_a_negative_is_decoded_again_once_and_the_run_says_why(
    phantoms, tmp_path, direct, monkeypatch, capsys, negative
):
    data = shutil.copytree(phantoms, tmp_path / "data")
    (data / "test/phantom_test_0.png").unlink()
    ramp = Image.fromarray(np.arange(400, dtype=np.uint16).reshape(20, 20))
    ramp.save(data / "test/phantom_test_0.TIF", tiffinfo={262: 0})

    def run():
        return raycap.run(JOB, data=data, out=tmp_path / "run", overrides=SHORT)["computed"]

    with monkeypatch.context() as earlier:
        earlier.setattr(Decode, "corrections", ())
        if negative:
            earlier.setattr("raycap.corpus.images.photos._is_white_zero", lambda image: False)
        run()
    capsys.readouterr()
    assert run() == (["pixels", "scores"] if negative else [])
    assert ("pixels is computed again, with all that is built on it" in capsys.readouterr().err) == negative
    assert len(list(tmp_path.glob("run/steps/decode-*"))) == 3 + negative
    assert run() == []
    for pixels in tmp_path.glob("run/steps/decode-*"):
        shutil.rmtree(pixels)
    assert run() == ["pixels"]


@pytest.mark.parametrize(
    ("content", "was_wrong"),
    [
        (lambda: dicom(TWELVE, PresentationLUTShape="INVERSE"), True),
        (RAMPS["HTJ2K"], True),
        (lambda: dicom(TWELVE, "MONOCHROME1", PresentationLUTShape="INVERSE", PixelPaddingValue=0), False),
        (lambda: dicom(TWELVE)[:-500], False),
    ],
    ids=["misread", "wrongly rejected", "unusual but right", "rightly rejected"],
)
def test_only_dicom_files_that_now_give_other_pixels_bring_a_new_fingerprint(
    tmp_path, direct, monkeypatch, content, was_wrong
):
    data = saved(tmp_path / "data", {"a.dcm": content(), "b.dcm": dicom(TWELVE)})

    def stored():
        raycap.run({"steps": {"pixels": {"use": "decode", "size": 16}}}, data=data, out=tmp_path / "run")
        return set(tmp_path.glob("run/steps/decode-*"))

    with monkeypatch.context() as earlier:
        earlier.setattr(Decode, "corrections", ())
        earlier.setattr("raycap.corpus.images.dicom.greys._is_inverse", lambda data: False)
        earlier.setattr("raycap.corpus.images.dicom.codecs._LABEL", "pillow")
        before = stored()
    assert len(stored() - before) == was_wrong
