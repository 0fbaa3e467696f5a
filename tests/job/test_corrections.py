"""A mended fault replaces the results that it made wrong, and no others."""

import shutil

import numpy as np
from PIL import Image

import raycap
from raycap.steps.images.decode import Decode

JOB = {
    "steps": {
        "pixels": {"use": "decode", "size": 16},
        "tagger": {"use": "train_tagger", "images": "pixels", "backbone": "test_resnet", "pretrained": False},
        "scores": {"use": "tag", "model": "tagger", "images": "pixels", "compile": False},
    }
}
SHORT = {"tagger.train": {"epochs": 1}, "tagger.size": 64}


def test_only_a_split_with_a_tiff_is_decoded_again_once_and_the_run_says_why(
    phantoms, tmp_path, direct, monkeypatch, capsys
):
    data = shutil.copytree(phantoms, tmp_path / "data")
    (data / "test/phantom_test_0.png").unlink()
    Image.fromarray(np.arange(400, dtype=np.uint16).reshape(20, 20)).save(data / "test/phantom_test_0.TIF")

    def run(out="run"):
        return raycap.run(JOB, data=data, out=tmp_path / out, overrides=SHORT)["computed"]

    with monkeypatch.context() as earlier:
        earlier.setattr(Decode, "corrections", ())
        run()
    capsys.readouterr()
    assert run() == ["pixels", "scores"]
    assert (
        "pixels is computed again, with all that is built on it, because an earlier"
        in capsys.readouterr().err
    )
    assert len(list(tmp_path.glob("run/steps/decode-*"))) == 4
    raycap.manage_store(tmp_path / "run", free=True)
    assert run() == []

    run("new")
    assert run("new") == []
    assert "computed again" not in capsys.readouterr().err
