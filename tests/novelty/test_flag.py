"""A run flags the images that are unlike its training images, wherever it is applied."""

import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import raycap
from raycap.corpus.phantoms import draw_phantom
from raycap.job.cautions import of_unfamiliar
from raycap.job.predictions import UNFAMILIAR
from raycap.pipeline.pictures import Packer
from tests.api.test_results import table_of
from tests.predicting.trained import TAGGER, TAGGING


def strange_images(count, seed=0):
    rng = np.random.default_rng(seed)

    def noise(number):
        shape = (*rng.integers(64, 600, 2), *[3] * (number % 2))
        if number % 3:
            return rng.normal(rng.uniform(60, 190), rng.uniform(10, 80), shape).clip(0, 255).astype(np.uint8)
        return rng.integers(0, 256, shape, np.uint8)

    return {
        "noise": list(map(noise, range(count))),
        "blank": [np.full((200, 300), level, np.uint8) for level in np.linspace(0, 255, count).astype(int)],
        "phantoms": [draw_phantom(rng).image for _ in range(count)],
    }


def flagged_in(folder):
    return {key for key, row in table_of(folder).items() if row["unfamiliar"]}


@pytest.fixture
def with_odd_ones(phantoms, tmp_path):
    """The phantoms, in which three test images are noise, black and white."""
    data, odd = shutil.copytree(phantoms, tmp_path / "data"), strange_images(2)
    for number, image in enumerate([odd["noise"][0], *odd["blank"]]):
        Image.fromarray(image).save(data / f"test/phantom_test_{number}.png")
    return data, {f"phantom_test_{number}" for number in range(3)}


def test_run_predict_load_and_an_export_flag_the_same(with_odd_ones, tmp_path, direct):
    (data, odd), run = with_odd_ones, tmp_path / "run"
    job = {"device": "cpu", "steps": TAGGING | {"tagger": TAGGER | {"train": {"epochs": 1}}}}
    with mock.patch.object(Packer, "decoded", autospec=True, side_effect=Packer.decoded) as decoded:
        outcome = raycap.run(job, data=data, out=run)
    assert (flagged_in(run), outcome["unfamiliar"]) == (odd, 3)
    assert decoded.call_count == 101 + 24 + 24
    assert any(each.startswith("3 of 24 images are unlike") for each in outcome["warnings"])

    files = [data / f"test/phantom_test_{number}.png" for number in (1, 7)]
    (warning,) = raycap.predict(run, files, out=tmp_path / "new")["warnings"]
    assert flagged_in(tmp_path / "new") == {"phantom_test_1"} and "nothing: phantom_test_1." in warning
    raycap.export(run, out=tmp_path / "export")
    for folder in (run, tmp_path / "export"):
        black, usual, study = raycap.load(folder).predict([*files, files[1:] * 2])
        assert (black.unfamiliar, black.warnings, usual.warnings) == (True, [UNFAMILIAR], [])
        assert usual.as_dict()["unfamiliar"] is study.unfamiliar is False

    assert raycap.run(job | {"false_flags": 0}, data=data, out=run)["computed"] == []
    assert not flagged_in(run) and raycap.load(run).predict(files)[0].unfamiliar is None


@pytest.mark.slow
def test_on_the_real_sample(shared, tmp_path, direct):
    """The flag depends on the pixels alone, so the least of taggers will do."""
    tagger = TAGGER | {"size": 32, "min_count": 100, "train": {"epochs": 1}}
    steps = TAGGING | {"pixels": {"use": "decode", "size": 224}, "tagger": tagger}
    outcome = raycap.run({"device": "cpu", "steps": steps}, data=shared / "data/roco-sample", out=tmp_path)
    model = raycap.load(tmp_path)
    caught = {
        kind: sum(each.unfamiliar for each in model.predict(images))
        for kind, images in strange_images(200).items()
    }
    print(f"Flagged: {outcome['unfamiliar']} of 341 test images, and of 200 each, {caught}")
    assert outcome["unfamiliar"] <= 0.03 * 341 and min(caught.values()) >= 0.95 * 200


@pytest.mark.parametrize(("flagged", "rows", "warns"), [(1, 1, 1), (1, 40, 0), (12, 1000, 0), (30, 1000, 1)])
def test_a_share_that_ordinary_images_reach_is_no_warning(flagged, rows, warns):
    warnings = list(of_unfamiliar(["a"] * flagged, rows, 0.01, "studies"))
    assert len(warnings) == warns and all("studies are unlike" in each for each in warnings)
