"""`raycap check` and `raycap score`, as they are typed."""

import gzip

import pytest

from tests.cli.test_commands import as_json, invoke
from tests.corpus.saving import hub_file, png, saved, zipped


@pytest.fixture
def faulty(tmp_path):
    return saved(
        tmp_path,
        {
            "train_captions.csv": 'Title\nID,Caption\na,"One\nmore"\ngone,Two\nb, \na.png,Again\nb,Again\n',
            "train_concepts.csv": "ID,CUIs\na,C1\ngone,\n\nb,C1;C2\n",
            "test_concepts.csv": "ID,CUIs\nt,C3\nu,C1\n",
            "cui_names.csv": "CUI,Name\nC1,One\nC3,Name nicht gefunden\n",
            "train.zip": zipped({"a.png": png(1), "b.png": png(2), "x/spare.png": png(3)}),
            "test/t.TIF": png(2, kind="TIFF"),
            "test/u.png": png(4)[:150],
        },
    )


def test_each_finding_has_its_file_and_line(faulty):
    report = as_json("check", faulty, status=2)
    found = {
        (each["kind"], each["subject"], each["file"].removeprefix(f"{faulty}/"), each["line"])
        for each in report["findings"]
    }
    assert found == {
        ("duplicate", "a", "train_captions.csv", 7),
        ("duplicate", "b", "train_captions.csv", 8),
        ("missing", "gone", "train_concepts.csv", 3),
        ("extra", "spare", "train.zip/x/spare.png", None),
        ("empty_caption", "b", "train_captions.csv", 6),
        ("unnamed", "C2", "train_concepts.csv", 5),
        ("unnamed", "C3", "test_concepts.csv", 2),
        ("identical", "t", "test/t.TIF", None),
        ("unreadable", "u", "test/u.png", None),
    }
    assert report["errors"] == ["train: 2 repeated IDs: a, b"]
    shown = invoke("check", faulty).stdout
    assert f"{faulty}/train_captions.csv, line 7: the ID a is on line 3 already" in shown
    assert "t in test has the same pixels as b in train" in shown


def test_parquet_findings_have_rows(tmp_path):
    rows = [("a", png(1), "One", []), ("b", png(2), "", [])]
    saved(tmp_path, {"train.parquet": hub_file(rows), "test.parquet": hub_file([("c", png(1), "x", [])])})
    shown = invoke("check", tmp_path).stdout
    assert "train.parquet, row 2: the caption of b is empty" in shown
    assert "test.parquet, row 1: c in test has the same pixels as a in train" in shown


def test_a_patient_in_two_splits_is_found_and_not_named(tmp_path):
    table = "No,Report,MRN,split\na,One,Zebedee,train\nb,Two,Zebedee,test\n"
    saved(tmp_path, {"t.csv": table, "a.png": png(1), "b.png": png(2)})
    named = [f"--column={each}" for each in ("id=no", "captions=report", "group=mrn")]
    report = as_json("check", tmp_path, *named)
    assert [(each["kind"], each["line"]) for each in report["findings"]] == [("shared_group", 3)]
    assert "zebedee" not in str(report).lower()
    assert "Did you mean 'captions'" in as_json("check", tmp_path, "--column=caption=x", status=2)["error"]


@pytest.mark.parametrize(
    ("name", "gold", "options"),
    [
        (
            "gold.csv.gz",
            gzip.compress("\ufeffTitle\r\n id ; CUIS\r\nb.JPG;c1\r\n;\r\na;C2;C3\r\n".encode()),
            [],
        ),
        ("gold.parquet", hub_file([("b", b"", "", ["C1"]), ("a", b"", "", ["C2", "C3"])]), []),
        ("gold.tsv", "No\tTags\nb\tC1\na\tC2;C3\n", ["--column", "id=No", "--column", "concepts=Tags"]),
    ],
    ids=["text", "parquet", "own columns"],
)
def test_score_reads_what_a_job_reads(tmp_path, name, gold, options):
    saved(tmp_path, {name: gold, "run.csv": "a|C2\nb|C1\n"})
    scores = as_json("score", "--gold", tmp_path / name, "--pred", tmp_path / "run.csv", *options)
    assert scores["f1"] == pytest.approx((1 + 2 / 3) / 2)


def test_a_job_is_checked_with_its_own_corpus_and_columns(tmp_path):
    table = "No,Text,Who,split\na,One,Zebedee,train\nb,Two,Zebedee,test\nc,Three,Other,train\n"
    data = saved(tmp_path / "data", {"t.csv": table, "a.png": png(1), "b.png": png(2), "c.png": png(1)})
    job = "columns: {id: 'No', captions: Text, group: Who}\nsteps: {pixels: {use: decode}}\n"
    saved(tmp_path, {"bare.yaml": job, "job.yaml": f"{job}data: {data}"})
    report = as_json("check", tmp_path / "job.yaml")
    assert {(each["kind"], each["subject"]) for each in report["findings"]} >= {("copy", "c")}
    assert {each["kind"] for each in report["findings"]} == {"copy", "shared_group"}
    assert as_json("check", tmp_path / "bare.yaml", "--data", data) == report
    assert "names no corpus" in as_json("check", tmp_path / "bare.yaml", status=2)["error"]
