"""An increment, a run on studies and a `vlm` run, as a release stored them, open whole and go on working."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pyarrow import parquet

import raycap
from tests.release.conftest import RELEASES, contents

pytestmark = pytest.mark.parametrize(
    "release", [each for each in RELEASES if (each / "vlm.yaml").exists()], ids=lambda folder: folder.name
)
CORPORA = {"increment": "growing", "studies": "hospital", "vlm": "corpus"}
NEW = {"studies": "new/studies", "vlm": "new/images"}


def run_again(run):
    return raycap.run(f"{run}.yaml", data=CORPORA[run], out=run)


def submissions(run):
    return contents(run, [each.relative_to(run) for each in Path(run).glob("*/submission.csv")])


@pytest.mark.parametrize("run", CORPORA)
def test_it_is_whole_and_is_not_computed_again(stored, no_workers, run):
    results = raycap.manage_store(run, verify=True)["results"]
    assert {each["name"] for each in results} == {each.name for each in Path(run, "steps").glob("*-*")}
    assert {(each["state"], bool(each["damaged"])) for each in results} == {("stored", False)}
    before = submissions(run)
    for name in before:
        Path(run, name).unlink()
    assert run_again(run)["computed"] == []
    assert submissions(run) == before != {}


def assert_has_the_files_pixels():
    rows = raycap.read_rows("increment", "pixels").to_pydict()
    files = sorted(Path("growing/test").iterdir())
    assert rows["ID"] == [file.stem for file in files]
    for pixels, file in zip(rows["pixels"], files, strict=True):
        expected = np.asarray(Image.open(file).resize((16, 16), Image.Resampling.BICUBIC).convert("RGB"))
        assert np.array_equal(np.reshape(pixels, expected.shape), expected)


def test_borrowed_rows_are_found_even_once_the_store_is_freed(stored, no_workers):
    result = json.loads(Path("increment/run.json").read_text())["steps"]["pixels"]["rows"]["test"]
    assert json.loads(Path("increment/steps", result, "result.json").read_text())["facts"]["lenders"]
    assert_has_the_files_pixels()
    tokens = raycap.read_rows("increment", "vision")
    raycap.manage_store("increment", free=True)
    assert_has_the_files_pixels()
    assert raycap.read_rows("increment", "vision") == tokens


def test_an_increment_lends_its_rows_to_the_next(stored, direct, capfd):
    shutil.copy("new/images/phantom_images_2.png", "growing/test/later.png")
    computed = run_again("increment")["computed"]
    assert "1 of 7 images are new or changed" in capfd.readouterr().err
    assert "base" not in computed
    assert_has_the_files_pixels()


@pytest.mark.parametrize("run", NEW)
def test_predict_and_load_give_what_the_release_predicted(stored, direct, run):
    """The scores tell weights and images apart where a tiny model's words do not."""
    shutil.rmtree(CORPORA[run])
    raycap.predict(run, NEW[run], out="now")
    assert submissions("now") == submissions(f"predicted-{run}")
    then, now = (
        parquet.read_table(f"{out}/predictions.parquet").to_pylist() for out in (f"predicted-{run}", "now")
    )
    given = [sorted(each.iterdir()) for each in sorted(Path(NEW[run]).glob("*/*"))]
    records = raycap.load(run, device="cpu").predict(given or sorted(Path(NEW[run]).iterdir()))
    for old, new, record in zip(then, now, records, strict=True):
        assert (record.caption, [each.cui for each in record.concepts]) == (old["caption"], old["concepts"])
        expected = pytest.approx(old["scores"] + old["probabilities"], abs=1e-4)
        assert new["scores"] + new["probabilities"] == expected
        scores = [each.score for each in record.candidates]
        assert scores + [each.probability for each in record.concepts] == expected
