import csv
from datetime import date, datetime, time, timedelta

import numpy as np
import pytest

from raycap.corpus.extra.dates import Dates
from raycap.corpus.extra.study_text import text_of
from raycap.corpus.layouts.discover import NEW, open_corpus, open_images
from raycap.corpus.splits import subset
from raycap.corpus.tables.columns import USUAL, Columns
from raycap.errors import InputError
from raycap.job.evidence.other_corpus import other_corpus
from raycap.job.spec.schema import Job
from raycap.progress import Progress
from tests.corpus.saving import png


def saved(folder, header, rows, with_images=None):
    for key in with_images or [row[0] for row in rows]:
        (folder / f"{key}.png").write_bytes(png(0))
    with open(folder / "studies.csv", "w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return folder


def column(corpus, name, split="train"):
    return text_of(corpus, split, [name])[name]


def test_a_prior_is_the_last_earlier_report_and_no_held_out_one_reaches_training(tmp_path):
    rng, splits = np.random.default_rng(0), ["train", "valid", "test"]
    rows = [
        (
            f"s{number}",
            f"p{rng.integers(8)}",
            datetime(2020, 1, 1) + timedelta(hours=3 * int(hours), minutes=1),
            rng.choice(splits),
            f"Report {number}",
        )
        for number, hours in enumerate(rng.permutation(400)[:90])
    ]
    corpus = open_corpus(saved(tmp_path, "ID,PatientID,Date,Split,Report", rows))
    for place, split in enumerate(splits):
        expected = {}
        for key, patient, when, own, _ in rows:
            known = [
                row for row in rows if row[1] == patient and row[2] < when and row[3] in splits[: place + 1]
            ]
            if own == split and known:
                expected[key] = max(known, key=lambda row: row[2])[4]
        assert len(expected) > 10
        assert column(corpus, "prior", split) == expected
    part = subset(corpus.splits["test"], np.array([5]))
    assert part.text["prior"] == {part.ids[0]: expected[part.ids[0]]}


def test_no_study_has_its_own_report_or_one_of_unknown_order_for_a_prior(tmp_path):
    rows = [
        ("first", "1", "20200101", "", "A", "Old"),
        ("morning", "1", "20200301", "80556.875", "B", "Morning"),
        ("front", "1", "20200301", "235950", "", "Night"),
        ("side", "1", "20200302", "000110", "", "Night"),
        ("untimed", "1", "20200301", "", "D", "Sometime"),
        ("undated", "1", "", "", "E", "Never"),
        ("null", "1", "NULL", "N/A", "H", "Never"),
        ("begun", "2", "20200101", "", "F", "Delayed series"),
        ("ended", "2", "20200103", "", "F", "Delayed series"),
        ("unchanged", "2", "20200105", "", "G", "Delayed series"),
    ]
    header = "ID,PatientID,StudyDate,StudyTime,Accession,Caption,Split"
    corpus = open_corpus(saved(tmp_path, header, [(*row, "train") for row in rows]))
    assert column(corpus, "prior") == {
        "morning": "Old",
        "front": "Morning",
        "side": "Morning",
        "untimed": "Old",
        "unchanged": "Delayed series",
    }


def test_new_images_have_priors_from_rows_whose_images_are_not_there(tmp_path):
    rows = [
        ("old", "7", "2019-05-01", "HISTORY: Cough. IMPRESSION: Clear."),
        ("now", "7", "2020-05-01", "IMPRESSION: Its own."),
        ("later", "7", "2021-05-01", "IMPRESSION: Later."),
        ("unread", "7", "2022-05-01", ""),
    ]
    saved(tmp_path, "ID,PatientID,Seen,Report", rows, ["now", "unread"])
    corpus = open_images(tmp_path, patients=Columns(date="Seen", sections=["Impression"]))
    assert column(corpus, "prior", NEW) == {"now": "Clear.", "unread": "Later."}
    with pytest.raises(InputError, match=r"columns\.date"):
        column(open_images(tmp_path, patients=USUAL), "prior", NEW)


def test_a_corpus_that_is_evaluated_whole_has_the_priors_of_its_splits(tmp_path):
    rows = [
        (f"{split}{patient}{year}", f"{split}{patient}", f"{year}-05-01", split, f"{split} {patient} {year}")
        for split in ("train", "valid", "test")
        for patient in range(12)
        for year in (2019, 2020)
    ]
    pictured = [row[0] for row in rows if row[0] != f"{row[3]}02019"]
    saved(tmp_path, "ID,PatientID,Date,Split,Report", rows, pictured)
    expected = {row[0]: row[4].replace("2020", "2019") for row in rows if "2020" in row[0]}
    corpus = open_corpus(tmp_path)
    assert {
        key: own for split in corpus.splits for key, own in column(corpus, "prior", split).items()
    } == expected
    whole = other_corpus(Job(data=str(tmp_path), steps={"pixels": {"use": "decode"}}), None, Progress(False))
    assert column(whole, "prior", "test") == expected
    with pytest.raises(InputError, match="holds the captions"):
        column(whole, "Report", "test")


def test_a_column_called_prior_is_taken_as_it_is(tmp_path):
    saved(tmp_path, "ID,Prior", [("a", "Given"), ("b", "")])
    assert column(open_images(tmp_path), "prior", NEW) == {"a": "Given"}


def test_a_column_that_holds_the_target_is_refused_under_any_name(tmp_path):
    rows = [
        (
            f"s{n}",
            "train",
            f"Lungs clear. Heart normal. Nodule {n}.",
            "Nodule",
            f"Read: LUNGS CLEAR, heart normal, nodule {n}",
            f"Nodule {n}",
            "Nodule?",
        )
        for n in range(6)
    ]
    corpus = open_corpus(saved(tmp_path, "ID,Split,Report,Labels,Notes,Conclusion,Indication", rows))
    for name in ("report", "Labels", "Notes", "Conclusion"):
        with pytest.raises(InputError, match=f"{name} holds the captions or labels"):
            column(corpus, name)
    assert set(column(corpus, "indication").values()) == {"Nodule?"}
    with pytest.raises(InputError, match=r"\{Indicaton\} cannot be filled.*The columns are: .*Indication"):
        column(corpus, "Indicaton")
    with pytest.raises(InputError, match="names no patients"):
        column(corpus, "prior")


@pytest.mark.parametrize(
    ("cell", "clock", "expected"),
    [
        ("2024-01-31", "", None),
        ("2024-01-31 00:00:00", "", None),
        ("20240131", "140500.25", time(14, 5)),
        ("20240131140500", "", time(14, 5)),
        ("2024/1/31", "14:05", time(14, 5)),
        ("2024-01-31T15:05:00+01:00", "", time(14, 5)),
        ("1/31/2024 2:05 PM", "", time(14, 5)),
        ("31/01/2024 14:05", "", time(14, 5)),
        ("31.1.2024", "", None),
    ],
)
def test_dates_as_tables_have_them(cell, clock, expected):
    assert Dates("Date", [cell]).moment(cell, clock) == (date(2024, 1, 31), expected)


def test_dates_that_could_be_put_in_the_wrong_order_are_refused():
    assert Dates("Date", ["1/2/2024", "13/2/2024"]).moment("1/2/2024").day == date(2024, 2, 1)
    for cells in (["1/2/2024"], ["13/2/2024", "2/13/2024"], ["310124"], ["1/2/24"], ["2024-13-01"], ["May"]):
        with pytest.raises(InputError, match="Write dates as"):
            Dates("Date", cells).moment(cells[0])
