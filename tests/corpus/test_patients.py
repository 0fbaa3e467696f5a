"""A patient is in one split, however the corpus names them."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem
from pydicom import uid

import raycap
from raycap.corpus.layouts.discover import NEW, Studies, open_corpus, open_images
from raycap.corpus.splits import Resplit, resplit
from raycap.corpus.tables.columns import Columns
from tests.cli.test_commands import invoke
from tests.corpus.images.test_dicom import dicom, item
from tests.corpus.images.test_misread import bare
from tests.corpus.saving import parquet, png, saved, table, zipped

ROWS = range(120)
JOB = {
    "device": "cpu",
    "steps": {
        "pixels": {"use": "decode", "size": 16},
        "embeddings": {"use": "tests.corpus.greys:Greys", "images": "pixels"},
        "scores": {"use": "knn", "embeddings": "embeddings", "neighbours": 3},
        "concepts": {"use": "threshold", "scores": "scores", "value": 0.5},
    },
}


def scan(n, **fields):
    return dicom(np.random.default_rng(n).integers(0, 256, (16, 16), np.uint8), **fields)


def patient(n):
    return 101 + n // 4


def labels(names, *columns):
    header, cells = zip(*columns, strict=True) if columns else ((), ())
    rows = ((name, f"Report {n}", f"C{n % 3}", *(cell(n) for cell in cells)) for n, name in enumerate(names))
    return table(("ID", "Caption", "CUIs", *header), rows)


def in_a_column(name, cell=patient):
    return {f"i{n}.png": png(n) for n in ROWS} | {"all.csv": labels((f"i{n}" for n in ROWS), (name, cell))}


def in_paths(path):
    return {f"{path(n)}.png": png(n) for n in ROWS} | {"all.csv": labels(map(path, ROWS))}


def in_headers(file=lambda n: scan(n, PatientID=str(patient(n))), *columns):
    return {f"i{n}.dcm": file(n) for n in ROWS} | {"all.csv": labels((f"i{n}" for n in ROWS), *columns)}


def any_encoding(n):
    """With a long header in some, and sequences that name other patients."""
    fields = {"PatientID": f"{patient(n):06}", "ReferencedPatientSequence": item(PatientID=f"other{n % 2}")}
    fields |= {"LongCodeValue": "x" * 9000} if n % 3 else {}
    syntax = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian)
    return (
        bare(scan(n, syntax=syntax[1], **fields)) if n % 4 == 3 else scan(n, syntax=syntax[n % 4], **fields)
    )


def by_study():
    files = {f"A{n}/i{n}.dcm": scan(n, PatientID="") for n in ROWS}
    rows = ((f"A{n}", patient(n), f"Report {n}") for n in ROWS)
    return files | {"reports.csv": table(("Accession", "Medical Record Number", "Report"), rows)}


def through_studies():
    studies = table(("Accession Number", "Patient No."), ((f"A{n // 2}", patient(n)) for n in ROWS[::2]))
    return in_a_column("Accession Number", lambda n: f"A{n // 2}") | {"orders.csv": studies}


SPELLINGS = ("{}", "{}.0", " 00{} ", '="{}"')
CORPORA = {
    **{
        name: lambda name=name: in_a_column(name)
        for name in ("Medical Record Number", "MRN", "MRN #", "Pat_ID", "anon_patient_id", "Patient Name")
    },
    "spellings": lambda: in_a_column("patient_id", lambda n: SPELLINGS[n % 4].format(patient(n))),
    "a table of its own": lambda: (
        in_a_column("Ward") | {"who.csv": table(("file", "MRN"), ((f"i{n}.png", patient(n)) for n in ROWS))}
    ),
    "studies": by_study,
    "through studies": through_studies,
    "accessions": lambda: in_a_column("accession"),
    "CheXpert": lambda: in_paths(lambda n: f"patient{patient(n):05}/study{n % 4}/i{n}"),
    "MIMIC": lambda: in_paths(lambda n: f"files/p1{n // 60}/p1000{patient(n)}/i{n}"),
    "names": lambda: in_paths(lambda n: f"sub-{patient(n)}_i{n}"),
    "headers": in_headers,
    "encodings": lambda: in_headers(any_encoding),
    "zip": lambda: {"all.csv": (files := in_headers()).pop("all.csv"), "images.zip": zipped(files)},
    "exports": lambda: in_headers() | {f"i{n}.png": png(n) for n in ROWS},
    "blank cells": lambda: in_headers(
        lambda n: scan(n, PatientID=f"H{patient(n)}"), ("MRN", lambda n: (patient(n), "", "N/A", "-")[n % 4])
    ),
    "anonymised": lambda: in_headers(
        lambda n: scan(n, PatientID="RESEARCH", StudyInstanceUID=f"2.25.{patient(n)}")
    ),
    "two numberings": lambda: in_headers(lambda n: scan(n, PatientID=str(patient(n) + 1)), ("MRN", patient)),
    "Parquet": lambda: {
        "all.parquet": parquet(
            {
                "image": [scan(n, PatientID=str(patient(n))) for n in ROWS],
                "id": [f"i{n}" for n in ROWS],
                "caption": ["Report"] * len(ROWS),
            }
        )
    },
}


def homes_of(corpus):
    homes = {}
    for name, split in corpus.splits.items():
        for key in split.ids:
            homes.setdefault(patient(int(key.rpartition("i")[2].removeprefix("A"))), set()).add(name)
    return homes


@pytest.mark.parametrize("name", CORPORA)
def test_made_splits_keep_each_patient_whole_and_no_two_are_joined(tmp_path, name):
    corpus = open_corpus(saved(tmp_path, CORPORA[name]()))
    for each in (corpus, resplit(corpus, Resplit())):
        assert [len(homes) for homes in homes_of(each).values()] == [1] * 30
    assert len({group for split in corpus.splits.values() for group in split.groups.values()}) == 30


def test_a_patient_has_one_split_whatever_names_them(tmp_path):
    first, *others = (
        homes_of(open_corpus(saved(tmp_path / str(n), files)))
        for n, files in enumerate(
            [in_a_column("patient"), in_a_column("patient", lambda n: f"{patient(n)}.0"), in_headers()]
        )
    )
    assert others == [first, first]


def test_a_resplit_keeps_the_patients_that_only_paths_name(tmp_path):
    for split, rows in (("train", ROWS[:100]), ("valid", ROWS[100:])):
        paths = {n: f"{split}/patient{patient(n):05}/study1/i{n}.png" for n in rows}
        flags = table(("Path", "Edema"), ((f"CheXpert/{path}", n % 2) for n, path in paths.items()))
        saved(tmp_path, {path: png(n) for n, path in paths.items()} | {f"{split}.csv": flags})
    assert all(len(homes) == 1 for homes in homes_of(resplit(open_corpus(tmp_path), Resplit())).values())


def test_only_the_start_of_each_file_is_read_for_its_patient(tmp_path):
    saved(tmp_path, in_headers(lambda n: dicom(np.zeros((256, 256), np.uint8), PatientID=str(patient(n)))))
    with mock.patch.object(
        LocalFileSystem, "cat_file", autospec=True, side_effect=LocalFileSystem.cat_file
    ) as cat:
        corpus = open_corpus(tmp_path)
    assert all(len(homes) == 1 for homes in homes_of(corpus).values())
    assert sum(call.kwargs["end"] for call in cat.call_args_list) <= len(ROWS) * 2 * 4096


def given_splits(folder):
    """Every patient of the test split has trained too."""
    for split, rows in (("train", [n for n in ROWS[:40] if n % 4]), ("test", ROWS[:40:4])):
        saved(folder, {f"{split}/i{n}.dcm": scan(n, PatientID=f"SECRET{patient(n)}") for n in rows})
        saved(folder, {f"{split}.csv": labels(f"i{n}" for n in rows)})
    return folder


def test_given_splits_that_share_patients_are_told_everywhere_and_no_patient_is_named(tmp_path, direct):
    data, run = given_splits(tmp_path / "data"), tmp_path / "run"
    checked = invoke("check", data, "--json")
    assert [each["kind"] for each in json.loads(checked.stdout)["findings"]] == ["shared_group"] * 10
    told = "10 of 10 test images are of a patient or article that is in train too"
    assert told in raycap.run(JOB, data=data, out=run)["warnings"][0]
    assert invoke("report", run, "--shareable").exit_code == 0
    for page in ("report.html", "report-shareable.html"):
        assert told in (run / page).read_text().partition('<div class="cards">')[0]
    raycap.export(run, out=tmp_path / "export", with_training_data=True)
    assert told in (tmp_path / "export/README.md").read_text()
    written = [
        file.read_bytes() for top in (run, tmp_path / "export") for file in top.rglob("*") if file.is_file()
    ]
    assert not any(b"secret1" in content.lower() for content in [*written, checked.output.encode()])


def test_copies_of_training_images_are_told_too(tmp_path, direct):
    for split, seeds in (("train", range(20)), ("test", (3, 7, 40, 41))):
        files = {f"{split}/{split}{n}.png": png(n) for n in seeds} | {f"{split}/{split}.png": b"broken"}
        saved(tmp_path / "data", files | {f"{split}.csv": labels(files)})
    outcome = raycap.run(JOB, data=tmp_path / "data", out=tmp_path / "run", progress=False)
    assert outcome["warnings"][0].startswith("2 of 5 test images are copies of files in train")


@pytest.mark.parametrize(
    ("cell", "told"),
    [(lambda n: patient(n) + (n == 5), ["labels: i5"]), (patient, []), (lambda n: patient(n) + 1, [])],
)
def test_a_row_that_names_another_patient_than_its_file_is_told(tmp_path, cell, told):
    files = in_headers(lambda n: scan(n, PatientID=f"00{patient(n)}"), ("MRN", cell))
    notes = open_corpus(saved(tmp_path, files)).notes
    assert [note[-10:] for note in notes if "another patient" in note] == told


def test_a_run_on_splits_by_image_still_opens_and_says_why_it_trains_again(tmp_path, direct, capsys):
    data, run = saved(tmp_path / "data", in_headers()), tmp_path / "run"
    with mock.patch("raycap.corpus.patients.sources.Finder.sources", return_value=[]):
        assert "Nothing names the patients" in raycap.run(JOB, data=data, out=run)["warnings"][0]
    record = json.loads((run / "run.json").read_text())
    del record["by_patient"], record["warnings"]
    (run / "run.json").write_text(json.dumps(record))

    assert raycap.predict(run, data / "i0.dcm", out=tmp_path / "new")["images"] == 1
    assert invoke("report", run).exit_code == 0
    assert "that is in train too" in (run / "report.html").read_text()
    capsys.readouterr()
    assert not any("patient" in each for each in raycap.run(JOB, data=data, out=run)["warnings"])
    assert "trained again, because the splits of this folder's run" in capsys.readouterr().err
    assert not raycap.run(JOB, data=data, out=run)["computed"]
    assert "trained again" not in capsys.readouterr().err


def test_a_sweeps_choice_is_told_where_its_winner_is_run_elsewhere(tmp_path, direct):
    data = saved(tmp_path / "data", in_a_column("MRN"))
    job = JOB | {"sweep": {"space": {"concepts.value": [0.3, 0.6]}, "maximize": "concepts.f1"}}
    raycap.sweep(job, data=data, out=tmp_path / "sweep")
    best = shutil.copy(tmp_path / "sweep/sweep/best.yaml", tmp_path)
    shutil.rmtree(tmp_path / "sweep")
    outcome, told = (
        raycap.run(best, out=tmp_path / "run"),
        "settings on valid, so its valid scores are optimistic",
    )
    assert outcome["metrics"]["chosen_on"] == {"concepts": {"valid": ["the sweep"]}}
    raycap.export(tmp_path / "run", out=tmp_path / "export", with_training_data=True)
    for text in (
        str(outcome["warnings"]),
        *((tmp_path / name).read_text() for name in ("run/report.html", "export/README.md")),
    ):
        assert told in text


@pytest.mark.parametrize(
    ("depth", "files", "studies"),
    [
        (1, {"a.png": png(1), "b.png": png(2)}, {"A17": 2}),
        (2, {"a.png": png(1), "SE1/a.png": png(2), "SE2/a.png": png(3)}, {"A17": 3}),
        (0, {name: scan(1, StudyInstanceUID="2.25.1") for name in ("IM1", "IM2")}, {"A17": 2}),
        (
            1,
            {f"IM{n}": scan(n, StudyInstanceUID=f"2.25.{n // 2}") for n in range(4)},
            {"2.25.0": 2, "2.25.1": 2},
        ),
        (
            2,
            {f"S{n // 2}/IM{n}": scan(n, StudyInstanceUID=f"2.25.{n // 2}") for n in range(4)},
            {"S0": 2, "S1": 2},
        ),
        (1, {"a.png": png(1), "S1/a.png": png(2), "S1/b.png": png(3)}, {"a": 1, "S1": 2}),
        (0, {"a.png": png(1), "b.png": png(2)}, {"a": 1, "b": 1}),
    ],
)
def test_a_studys_own_folder_is_one_study(tmp_path, depth, files, studies):
    for place in (saved(tmp_path / "A17", files), saved(tmp_path, {"A17.zip": zipped(files)}) / "A17.zip"):
        split = open_images(place, studies=Studies(Columns(), depth)).splits[NEW]
        assert {key: len(split.images_of(key)) for key in split.ids} == studies


def test_a_wrong_value_for_a_column_is_refused_with_the_right_ones(tmp_path):
    refused = invoke("check", tmp_path, "--column", "uncertain=ignore")
    assert refused.exit_code == 2 and "'negative', 'positive' or 'separate'" in refused.output


@pytest.mark.parametrize("joined_by", ["folder", "header"])
def test_what_would_join_many_of_a_tables_patients_names_none(tmp_path, joined_by):
    names = [f"pt{n // 60}/i{n}" if joined_by == "folder" else f"i{n}" for n in ROWS]
    site = (lambda n: "") if joined_by == "folder" else (lambda n: f"SITE{n // 60}")
    files = {f"{name}.dcm": scan(n, PatientID=site(n)) for n, name in enumerate(names)}
    corpus = open_corpus(saved(tmp_path, files | {"all.csv": labels(names, ("NHS number", patient))}))
    found = {own for split in corpus.splits.values() for own in split.patients.values()}
    assert len(found) == len(set(map(patient, ROWS))) and len(corpus.splits) == 3
    assert any("120 images go by the table's patients alone" in note for note in corpus.notes)
