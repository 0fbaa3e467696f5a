"""No kind of retrieval finds an image's own patient."""

import json
import pickle
from unittest import mock

import numpy as np
import pytest

import raycap
from raycap.corpus.layouts.discover import open_corpus
from raycap.pipeline.lots import Work
from raycap.pipeline.todo import Todo
from tests.cli.test_commands import invoke
from tests.corpus.images.test_dicom import dicom
from tests.corpus.saving import saved, table
from tests.corpus.test_patients import JOB
from tests.direct import without_ray
from tests.metrics.checkpoints import encoder

PATIENTS, EACH = 6, 9
FINDERS = {
    "exact": {"use": "neighbours"},
    "ivf": {"use": "neighbours", "index": {"kind": "ivf"}},
    "hnsw": {"use": "neighbours", "index": {"kind": "hnsw"}},
    "topical": {
        "use": "topic_neighbours",
        "concepts": "concepts",
        "vectors": "vectors",
        "floor": -1,
        "concept_floor": -1,
    },
}


def scan(patient, number, named=True):
    """A patient's images are alike, but no copies."""
    own, noise = (np.random.default_rng(seed).normal(size=(16, 16)) for seed in (patient, (patient, number)))
    levels = (128 + 30 * own + 10 * noise).clip(0, 255).astype(np.uint8)
    return dicom(levels, PatientID=f"MR{patient}" if named else "", PatientName="")


def corpus(folder, named=True):
    """A test image has the ID of another patient's training image."""
    for split, rows in (
        ("train", {f"i{p}-{n}": (p, n) for p in range(PATIENTS) for n in range(EACH)}),
        ("test", {f"i{(p + 1) % PATIENTS}-0": (p, EACH) for p in range(PATIENTS)}),
    ):
        saved(folder, {f"{split}/{key}.dcm": scan(*row, named) for key, row in rows.items()})
        cells = ((key, f"Report of case{p}", f"C{p}") for key, (p, _) in rows.items())
        saved(folder, {f"{split}.csv": table(("ID", "Caption", "CUIs"), cells)})
    names = table(("CUI", "Canonical name"), ((f"C{p}", f"finding {p}") for p in range(PATIENTS)))
    return saved(folder, {"cui_mapping.csv": names})


def job_with(*finders, **more):
    steps = {name: FINDERS[name] | {"embeddings": "embeddings", "count": 2} for name in finders}
    captions = {"use": "compose", "embeddings": "embeddings", "neighbours": "similar"}
    similar = {"use": "neighbours", "embeddings": "embeddings", "count": 2}
    return JOB | {
        "shard_size": 16,
        "steps": JOB["steps"] | more | steps | {"similar": similar, "captions": captions},
    }


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_patient")
    encoder("roberta", folder / "text", [f"finding {p}" for p in range(PATIENTS)])
    vectors = {"use": "concept_vectors", "model": str(folder / "text")}
    with without_ray():
        raycap.run(job_with(*FINDERS, vectors=vectors), data=corpus(folder / "data"), out=folder / "run")
    return folder / "run"


def rows_of(run, step, split):
    return dict(zip(*raycap.read_rows(run, step, split).select([0, 1]).to_pydict().values(), strict=True))


def patient_of(key, split):
    return (int(key[1]) - (split == "test")) % PATIENTS


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("step", FINDERS)
def test_the_neighbours_are_the_nearest_of_other_patients(run, step, split):
    pool, asking = (rows_of(run, "embeddings", name) for name in ("train", split))
    for key, found in rows_of(run, step, split).items():
        ids = [each["id"] if isinstance(each, dict) else json.loads(each)["id"] for each in found]
        others = [other for other in pool if patient_of(other, "train") != patient_of(key, split)]
        assert len(ids) == 2 and set(ids) <= set(others)
        cosines = {other: np.dot(pool[other], asking[key]) / np.linalg.norm(pool[other]) for other in others}
        assert step == "topical" or ids == sorted(others, key=cosines.get, reverse=True)[:2]


def test_a_new_image_gets_nothing_of_its_own_patient_however_it_is_given(run, tmp_path, direct):
    known = saved(tmp_path / "known", {"x.dcm": scan(2, 20)})
    listed = saved(tmp_path / "listed", {"x.dcm": scan(2, 20, False), "who.csv": "file,MRN\nx.dcm,mr2\n"})
    stranger = saved(tmp_path / "stranger", {"x.dcm": scan(2, 20, False)})
    # They share a folder of results, in which the last two differ only by their table.
    for images, is_own in ((known, False), (known / "x.dcm", False), (stranger, True), (listed, False)):
        raycap.predict(run, images, out=tmp_path / "out")
        assert ("case2" in (tmp_path / "out/captions/submission.csv").read_text()) == is_own
        assert ("C2" in (tmp_path / "out/concepts/submission.csv").read_text()) == is_own
    records = raycap.load(run).predict([known / "x.dcm", stranger / "x.dcm", scan(2, 21)])
    assert [("case2" in each.caption, "C2" in each.concepts) for each in records] == [
        (False, False),
        (True, True),
        (False, False),
    ]


@pytest.mark.parametrize("named", [True, False])
def test_only_results_that_could_have_found_a_patient_are_computed_again(tmp_path, direct, capsys, named):
    data = corpus(tmp_path / "data", named)
    with mock.patch("raycap.corpus.patients.sources.Finder.sources", return_value=[]):
        raycap.run(job_with(), data=data, out=tmp_path / "run")
    computed = raycap.run(job_with(), data=data, out=tmp_path / "run")["computed"]
    assert {*computed} >= {"scores", "similar", "captions"} if named else not computed
    assert "embeddings" not in computed
    assert ("because an image could find others of its own patient" in capsys.readouterr().err) == named


def test_an_export_holds_training_reports_only_on_request(run, tmp_path):
    refused = invoke("export", run, "--out", tmp_path / "out")
    assert refused.exit_code == 2 and "captions of training images" in refused.output
    assert not any(tmp_path.iterdir())
    assert invoke("export", run, "--out", tmp_path / "out", "--with-training-data").exit_code == 0
    (record,) = raycap.load(tmp_path / "out").predict([scan(2, 20)])
    assert "case" in record.caption and "case2" not in record.caption


def test_a_worker_is_sent_only_its_own_shards_patients(run):
    train = open_corpus(run.parent / "data").splits["train"]
    works = [Work("train", number, EACH, ()) for number in range(PATIENTS)]
    todo = Todo(works, [number * EACH for number in range(PATIENTS)], {"train": train}, with_patients=True)
    (work,) = pickle.loads(sent := pickle.dumps(todo.part(2, 3)))
    assert dict(zip(*work.patients, strict=True)) == {f"i2-{n}": train.patients["i2-0"] for n in range(EACH)}
    assert train.patients["i3-0"].encode() not in sent


def test_nor_does_it_hold_the_report_that_is_the_blind_baseline(run, tmp_path, direct):
    job = {"device": "cpu", "steps": {"same": {"use": "blind_caption"}}}
    raycap.run(job, data=run.parent / "data", out=tmp_path / "blind", progress=False)
    refused = invoke("export", tmp_path / "blind", "--out", tmp_path / "out")
    assert refused.exit_code == 2 and "captions of training images" in refused.output
