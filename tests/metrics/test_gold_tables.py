"""`score` and `compare` say what they read in a gold table, and `--column` is about that table alone."""

import openpyxl
import pytest

from tests.cli.test_commands import as_json, invoke
from tests.corpus.saving import saved, table

HEADER = ("Case", "Nodule", "Cyst", "Inpatient")
ROWS = [("a", 1, 0, 1), ("b", 0, 1, 1), ("c", 1, 1, 0)]
COLUMNS = ("--column", "id=Case", "--column", "concepts=Nodule,Cyst")


@pytest.fixture
def files(tmp_path):
    book = openpyxl.Workbook()
    for row in (HEADER, *ROWS):
        book.active.append(row)
    book.save(tmp_path / "gold.xlsx")
    saved(
        tmp_path,
        {"pred.csv": table(("ID", "Labels"), [("a", "Nodule"), ("b", "Cyst"), ("c", "Nodule;Cyst")])},
    )
    return tmp_path / "gold.xlsx", tmp_path / "pred.csv"


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_the_columns_that_were_taken_for_labels_are_said(files, flags):
    said = invoke("score", "--gold", files[0], "--pred", files[1], *COLUMNS[:2], *flags).stderr
    assert "its IDs in Case, and its concepts in Nodule, Cyst, Inpatient" in said
    assert "never predicted, and count as missed: Inpatient" in said and "pred.csv" not in said


def test_columns_describe_the_gold_alone(files, tmp_path):
    gold, pred = files
    assert as_json("score", "--gold", gold, "--pred", pred, *COLUMNS)["f1"] == 1
    assert as_json("compare", pred, pred, "--gold", gold, *COLUMNS)["metrics"]["f1"]["b"] == 1
    # The submission has a column of the gold's name too, and sections are cut from the gold alone.
    reports = table(("Case", "Draft"), [("a", "FINDINGS: Many words. IMPRESSION: A cyst.")])
    saved(
        tmp_path,
        {"reports.csv": reports, "own.csv": table(("ID", "Draft", "Caption"), [("a", "No", "A cyst.")])},
    )
    named = [
        part for each in ("id=Case", "captions=Draft", "sections=Impression") for part in ("--column", each)
    ]
    assert (
        as_json("score", "--gold", tmp_path / "reports.csv", "--pred", tmp_path / "own.csv", *named)["rouge1"]
        == 1
    )


def test_a_gold_with_a_row_for_each_image_is_scored_by_study_as_a_run_is(files, tmp_path):
    rows = [
        ("1.dcm", "a", "Nodule"),
        ("2.dcm", "b", "Cyst"),
        ("3.dcm", "c", "Cyst"),
        ("4.dcm", "c", "Nodule"),
    ]
    gold = saved(tmp_path, {"images.csv": table(("file", "Visit", "Labels"), rows)}) / "images.csv"
    assert as_json("score", "--gold", gold, "--pred", files[1], "--column", "study=Visit")["f1"] == 1
