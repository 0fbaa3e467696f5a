"""A volume is judged by several slices wherever it is met, and a study is of one patient."""

import gzip
import tracemalloc
from unittest import mock

import numpy as np
import pyarrow.parquet as pq
import pytest
from pydicom import uid

import raycap
from raycap.corpus.checks.describe import check
from raycap.corpus.layouts.discover import open_corpus
from raycap.steps.images.decode import Decode
from raycap.store.folder import Folder
from raycap.store.shards import Shard, read_all
from tests.corpus.images.test_dicom import RAMP, dicom
from tests.corpus.images.test_volumes import nifti
from tests.corpus.saving import parquet, png, saved, table, zipped
from tests.direct import without_ray
from tests.predicting.trained import TAGGING

BODY = np.random.default_rng(0).integers(0, 256, (16, 16, 16), np.uint8)
JOB = {"max_rejects": 1, "steps": {"pixels": {"use": "decode", "size": 16}}}
FORMS = {
    "frames": lambda: {"v.dcm": dicom(BODY)},
    "implicit, with no ending": lambda: {"v": dicom(BODY, syntax=uid.ImplicitVRLittleEndian)},
    "deflated": lambda: {"v.dcm": dicom(BODY, syntax=uid.DeflatedExplicitVRLittleEndian)},
    "a long header": lambda: {"v.dcm": dicom(BODY, PatientComments="a" * 9000, ImageComments="b" * 9000)},
    "NIfTI": lambda: {"v.nii.gz": gzip.compress(nifti(body=BODY))},
}


def decoded(data, out, **overrides):
    raycap.run(JOB, data=data, out=out, overrides=overrides)
    folder = max(out.glob("steps/decode-*"), key=lambda each: each.stat().st_mtime_ns)
    return {key: row[..., 0] for key, row in zip(*read_all([Shard(Folder(folder), 0, False)]), strict=True)}


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_a_volume_outside_a_study_gives_four_slices(tmp_path, direct, form, pack):
    files = {"a.png": png(0), "b.dcm": dicom(BODY[0]), **FORMS[form]()}
    data = saved(tmp_path / "data", {"all.zip": zipped(files)} if pack else files)
    rows = decoded(data, tmp_path / "run")
    assert np.array_equal(rows["v"], BODY[[2, 6, 10, 14]])
    assert np.array_equal(rows["b"][0], BODY[0]) and not rows["b"][1:].any()


def test_single_images_and_one_view_keep_their_shape(tmp_path, direct):
    data = saved(
        tmp_path / "data", {"b.dcm": dicom(BODY[0], NumberOfFrames=1), "c.nii": nifti(body=BODY[:1])}
    )
    assert all(np.array_equal(row, BODY[0]) for row in decoded(data, tmp_path / "flat").values())
    saved(data, FORMS["frames"]())
    assert np.array_equal(decoded(data, tmp_path / "one", **{"pixels.views": 1})["v"], BODY[8])
    assert decoded(data, tmp_path / "flat")["v"].shape == (4, 16, 16)


def test_volumes_in_parquet_are_found_or_else_refused(tmp_path, direct):
    def corpus(name, *images):
        return saved(tmp_path / name, {"test.parquet": parquet({"ID": ["a", "v"], "image": list(images)})})

    assert len(decoded(corpus("scans", dicom(RAMP), dicom(BODY)), tmp_path / "one")["v"]) == 4
    with pytest.raises(raycap.InputError, match="The image v is a volume"):
        decoded(corpus("mixed", png(0), dicom(BODY)), tmp_path / "other")


@pytest.fixture(scope="module")
def tagger(phantoms, tmp_path_factory):
    steps = TAGGING | {"tags": {"use": "threshold", "scores": "scores", "value": 0}}
    with without_ray():
        out = tmp_path_factory.mktemp("tagger")
        raycap.run({"steps": steps}, data=phantoms, out=out, overrides={"tagger.train.epochs": 1})
    return out


def test_predict_and_load_give_a_volume_the_highest_scores_of_its_slices(tagger, tmp_path, direct):
    def chances(concepts):
        return np.array([each["probability"] for each in sorted(concepts, key=lambda each: each["cui"])])

    body = BODY // np.arange(1, 17, dtype=np.uint8)[:, None, None]
    data, model = saved(tmp_path / "new", {"v.dcm": dicom(body), "a.png": png(0)}), raycap.load(tagger)
    records = model.predict([data / "a.png", data / "v.dcm", *body[[2, 6, 10, 14]]])
    flat, volume, *slices = (chances(each.as_dict()["concepts"]) for each in records)
    assert np.allclose(volume, np.max(slices, 0), atol=1e-5)
    stored = pq.read_table(raycap.predict(tagger, data, out=tmp_path / "out")["predictions"]).to_pylist()
    assert np.allclose(
        [row["probabilities"] for row in stored], -np.sort(-np.array([flat, volume])), atol=1e-5
    )


def test_check_looks_past_the_middle_slice(tmp_path):
    hollow, other = BODY.copy(), 255 - BODY
    hollow[8] = other[8] = 0
    files = {"train/a.dcm": dicom(hollow), "test/b.dcm": dicom(other), "test/c.dcm": dicom(0 * BODY)}
    findings = check(open_corpus(saved(tmp_path, files)))["findings"]
    assert [each["subject"] for each in findings if each["kind"] == "blank"] == ["c"]


def test_check_holds_one_large_file_at_a_time(tmp_path):
    content = dicom(np.zeros((300, 256, 256), np.uint8))
    corpus = open_corpus(saved(tmp_path, {f"{number}.dcm": content for number in range(6)}))
    tracemalloc.start()
    try:
        check(corpus)
        assert tracemalloc.get_traced_memory()[1] < 2.5 * len(content)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("one", "other", "is_refused"),
    [
        ({"PatientID": "Zebedee-1"}, {"PatientID": "Zebedee-2"}, True),
        ({"PatientID": ""}, {"PatientID": "", "PatientName": "Zebedee^Junior"}, True),
        ({"PatientID": "z1"}, {"PatientID": "Z1 ", "PatientName": "Zebedee^S"}, False),
        ({"PatientID": "0101"}, {"PatientID": "101.0"}, False),
        ({}, {"PatientID": "", "PatientName": ""}, False),
    ],
)
def test_load_refuses_a_study_of_two_patients(tagger, one, other, is_refused):
    study = [dicom(RAMP, **one), png(0), dicom(RAMP, **other)]
    (record,) = raycap.load(tagger).predict([study], keep_going=True)
    assert record.error == ("images 1 and 3 of 3 are of different patients" if is_refused else None)


@pytest.mark.parametrize("second", ["p1", "p2"])
def test_a_job_and_check_reject_such_a_study_also_where_it_was_stored(tmp_path, direct, second):
    patients = {"s1/a": "p1", "s1/b": second, "s2/a": "p3"}
    files = {f"test/{name}.dcm": dicom(RAMP, PatientID=key) for name, key in patients.items()}
    reports = table(("study", "report"), [("s1", "Clear."), ("s2", "Clear.")])
    data, is_mixed = saved(tmp_path / "data", files | {"test_captions.csv": reports}), second != "p1"
    with (
        mock.patch.object(Decode, "corrections", ()),
        mock.patch("raycap.corpus.images.views.require_one_patient", create=True),
    ):
        assert raycap.run(JOB, data=data, out=tmp_path / "run")["rejects"] == 0
    outcome = raycap.run(JOB, data=data, out=tmp_path / "run")
    assert (outcome["rejects"], outcome["computed"]) == (is_mixed, ["pixels"] * is_mixed)
    assert [each["ID"] for each in check(open_corpus(data))["rejects"]] == ["s1"] * is_mixed
