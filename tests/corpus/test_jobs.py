"""Whole jobs on images that are no plain files."""

import csv
import json

import numpy as np
import pytest
from PIL import Image

import raycap
from raycap.corpus.images.decode import decode
from raycap.errors import InputError
from raycap.job.spec.files import overridden
from raycap.job.spec.schema import validate
from raycap.store.results import Result
from raycap.store.shards import Shard, read_all
from tests.corpus.images.test_dicom import DEEP, dicom
from tests.corpus.images.test_images import RAMP, encoded
from tests.corpus.saving import hub_file, parquet, png, saved, table, zipped

TAGGER = {
    "pixels": {"use": "decode", "size": 32},
    "model": {
        "use": "train_tagger",
        "images": "pixels",
        "backbone": "test_resnet",
        "pretrained": False,
        "train": {"epochs": 1},
    },
    "scores": {"use": "tag", "model": "model", "images": "pixels"},
    "concepts": {"use": "threshold", "scores": "scores", "value": 0.05},
}


def run(tmp_path, job, out="run"):
    return raycap.run({"device": "cpu", "steps": TAGGER, **job}, out=tmp_path / out, progress=False)


def rejects(folder):
    return dict(list(csv.reader((folder / "rejects.csv").read_text().splitlines()))[1:])


@pytest.mark.parametrize("form", ["zip", "parquet"])
def test_every_id_of_a_mixed_shard_is_accounted_for(tmp_path, direct, form):
    good = {mode: encoded(Image.fromarray(RAMP).convert(mode), "TIFF") for mode in ("L", "P", "RGBA", "CMYK")}
    files = {"empty": b"", **good, "cut": png(1)[:150], "dicom": dicom(DEEP)}
    if form == "zip":
        saved(tmp_path / "data", {"test.zip": zipped({f"{key}.TIF": held for key, held in files.items()})})
    else:
        saved(tmp_path / "data", {"test.parquet": parquet({"image": [*files.values()], "id": [*files]}, 2)})
    run(tmp_path, {"data": str(tmp_path / "data"), "max_rejects": 1, "steps": {"pixels": TAGGER["pixels"]}})
    assert rejects(tmp_path / "run").keys() == {"empty", "cut"}
    name = json.loads((tmp_path / "run/run.json").read_text())["steps"]["pixels"]["rows"]["test"]
    ids, pixels = read_all([Shard(Result(f"{tmp_path}/run/steps/{name}"), 0, False)])
    assert ids == ["CMYK", "L", "P", "RGBA", "dicom"]
    assert all(np.array_equal(each, decode(good["L"], 32)) for each in pixels)


def test_a_hospitals_zip_runs_explains_and_predicts_and_nothing_leaks(tmp_path, direct, capfd):
    rng = np.random.default_rng(0)
    scans = {f"p{n // 2}/IM{n % 2}": dicom(rng.integers(0, 4000, (24, 40), np.uint16)) for n in range(40)}
    rows = [(key, f"C{n % 2};C7", key.partition("/")[0]) for n, key in enumerate(scans)]
    files = scans | {
        "../escape.png": png(1),
        "t.csv": table(("Scan", "Tags", "MRN"), [*rows, ("../escape", "C7", "")]),
    }
    data = saved(tmp_path / "in/here", {"ward.zip": zipped(files)}) / "ward.zip"
    columns = {"id": "scan", "concepts": "tags", "group": "mrn"}
    run(tmp_path, {"data": str(data), "columns": columns, "holdout": {"valid": 0.25, "test": 0.25}})
    assert rejects(tmp_path / "run") == {"../escape": "no image file"}
    assert "data:image/jpeg" in (tmp_path / "run/report.html").read_text()

    raycap.explain_run(tmp_path / "run", out=tmp_path / "run/why", limit=3, device="cpu", progress=False)
    about = [json.loads(file.read_text()) for file in (tmp_path / "run/why").glob("p*.json")]
    assert about and {(each["width"], each["height"]) for each in about} == {(40, 24)}

    new = (
        saved(tmp_path / "in", {"new.parquet": hub_file([("../../x", scans["p1/IM0"], "", [])])})
        / "new.parquet"
    )
    raycap.explain_run(tmp_path / "run", new, out=tmp_path / "run/new", device="cpu", progress=False)
    assert len(list((tmp_path / "run/new").glob("*x.png"))) == 1
    raycap.predict(tmp_path / "run", new, out=tmp_path / "run/tags", device="cpu", progress=False)
    assert "../../x,C" in (tmp_path / "run/tags/concepts/submission.csv").read_text()

    written = {file for file in tmp_path.rglob("*") if file.is_file()} - {data, new}
    assert all(
        file.is_relative_to(tmp_path / "run") and b"Zebedee" not in file.read_bytes() for file in written
    )
    assert "Zebedee" not in "".join(capfd.readouterr())


def test_faulty_ids_are_reported_before_any_step(tmp_path, capfd):
    files = {
        "train/a.png": png(1),
        "train/spare.png": png(2),
        "train_concepts.csv": "ID,CUIs\na,C1\ngone,C1\n",
    }
    job = {"data": str(saved(tmp_path / "data", files)), "steps": TAGGER}
    with pytest.raises(InputError, match="needs the split 'valid'"):
        raycap.run(job, out=tmp_path / "run")
    said = " ".join(capfd.readouterr().err.split())
    assert "no image file: gone" in said and f"left out: {job['data']}/train/spare.png" in said
    saved(tmp_path / "data", {"train_concepts.csv": "ID,CUIs\na,C1\na.png,C2\n"})
    with pytest.raises(InputError, match="line 3: the ID a is on line 2"):
        raycap.run(job, out=tmp_path / "run")
    assert not list(tmp_path.glob("run/steps/decode*"))


@pytest.mark.parametrize("name", ["columns", "holdout"])
def test_a_step_may_have_the_name_of_a_newer_field(name):
    job = overridden({"steps": {name: {"use": "decode"}}}, {f"{name}.size": 64})
    assert validate(job).steps[name].size == 64
