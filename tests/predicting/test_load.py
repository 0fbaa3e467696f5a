import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

import raycap
from raycap.corpus.images.decode import decode
from raycap.predicting.given_images import content_of
from tests.predicting.trained import TAGGER, TAGGING, submitted_rows


@pytest.fixture(scope="module")
def model(trained):
    return raycap.load(trained[0])


def row_of(record):
    return record.caption, ";".join(record.concepts)


def test_it_gives_the_submissions_rows_together_alone_and_from_threads(trained, model, new_files):
    expected = submitted_rows(trained[0])
    assert len({caption for caption, _ in expected.values()}) > 1
    assert {record.id: row_of(record) for record in model.predict(iter(new_files))} == expected
    with ThreadPoolExecutor(3) as pool:
        alone = list(pool.map(lambda file: model.predict([file])[0], new_files[:6]))
    assert list(map(row_of, alone)) == [expected[file.stem] for file in new_files[:6]]


def test_a_record_has_names_the_members_mean_probabilities_and_the_n_best(
    trained, model, phantoms, new_files
):
    (record,) = pickle.loads(pickle.dumps(model.predict(new_files[:1])))
    stored = {
        step: next(row for row in raycap.read_rows(trained[0], step).to_pylist() if row["ID"] == record.id)
        for step in ("scores", "near", "captions")
    }
    names = dict(line.split(",", 1) for line in (phantoms / "cui_mapping.csv").read_text().splitlines())
    assert record.concepts
    for concept in record.concepts:
        assert concept.name == names[concept.cui]
        mean = (stored["scores"][concept] + stored["near"][concept]) / 2
        assert concept.probability == pytest.approx(mean, abs=1e-5)
    assert record.candidates == stored["captions"]["captions"]
    assert json.loads(json.dumps(record.as_dict()))["concepts"][0]["cui"] == record.concepts[0]


def test_every_form_of_an_image_gives_the_same_row(model, new_files):
    file = new_files[0]
    picture = Image.open(file)
    forms = [
        file,
        str(file),
        file.read_bytes(),
        picture,
        np.asarray(picture),
        np.asarray(picture.convert("RGB")),
    ]
    assert len(set(map(row_of, model.predict(forms)))) == 1


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA", "I;16", "turned"])
def test_an_opened_picture_has_the_pixels_of_its_file(mode):
    levels = np.random.default_rng(0).integers(0, 4096, (20, 30, 4), np.uint16)
    picture, file = Image.fromarray(levels[..., 0] if mode == "I;16" else levels.astype(np.uint8)), BytesIO()
    if mode == "turned":
        (exif := Image.Exif())[274] = 6
        picture.convert("RGB").save(file, "JPEG", exif=exif)
    else:
        picture.convert(mode).save(file, "PNG")
    assert (decode(content_of(Image.open(file)).file, 24) == decode(file.getvalue(), 24)).all()
    if mode == "I;16":
        assert (decode(content_of(levels[..., 0]).file, 24) == decode(file.getvalue(), 24)).all()


def test_an_unreadable_image_is_an_error_or_a_record_and_harms_no_other(trained, model, new_files):
    images = [b"", new_files[0], "absent.png", np.zeros((3, 8, 8), np.uint8), new_files[0].parent]
    records = model.predict(images, keep_going=True)
    assert [(record.error or "")[:10] for record in records] == [
        "empty file",
        "",
        "no image f",
        "an array o",
        "a folder, ",
    ]
    assert row_of(records[1]) == submitted_rows(trained[0])[new_files[0].stem]
    with pytest.raises(raycap.InputError, match="The image at index 1 cannot be read: not a JPEG"):
        model.predict([new_files[0], b"text"])
    with pytest.raises(raycap.InputError, match=r"write predict\(\[image\]\)"):
        model.predict(str(new_files[0]))
    with pytest.raises(raycap.InputError, match="not int"):
        model.predict([3])
    assert model.predict([]) == []


def test_a_list_of_images_is_a_study_whose_scores_are_the_highest_of_its_images(
    phantoms, new_files, tmp_path, direct
):
    steps = TAGGING | {"tagger": TAGGER | {"train": {"epochs": 1}}}
    steps["tags"] = {"use": "threshold", "scores": "scores", "value": 0}
    raycap.run({"device": "cpu", "steps": steps}, data=phantoms, out=tmp_path)
    given = [new_files[0], new_files[:2], new_files[1], [new_files[0], b""]]
    *sound, bad = raycap.load(tmp_path).predict(given, keep_going=True)
    one, both, other = ({cui: cui.probability for cui in each.concepts} for each in sound)
    assert one != other and both == pytest.approx({cui: max(one[cui], other[cui]) for cui in one})
    assert bad.error == "image 2 of 2: empty file"


def test_it_imports_no_ray_and_writes_nothing(trained, new_files):
    before = {file: file.stat().st_mtime_ns for file in trained[0].rglob("*")}
    program = (
        "import sys, raycap; raycap.load(sys.argv[1]).predict(sys.argv[2:]); assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program, trained[0], new_files[0]], check=True)
    assert {file: file.stat().st_mtime_ns for file in trained[0].rglob("*")} == before


def test_a_step_that_only_looks_rows_up_is_refused(direct, phantoms, tmp_path):
    files = [str(phantoms / f"{split}_captions.csv") for split in ("valid", "test")]
    raycap.run({"steps": {"theirs": {"use": "import_captions", "files": files}}}, data=phantoms, out=tmp_path)
    with pytest.raises(raycap.InputError, match=r"'theirs' \(import_captions\) does not compute its rows"):
        raycap.load(tmp_path)
