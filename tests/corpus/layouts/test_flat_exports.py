"""An export from a PACS, whose files' names say nothing, beside a sheet of accession numbers."""

from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

import raycap
from raycap.corpus import corpus as reading
from raycap.corpus.checks.describe import table_warnings
from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.tables.columns import Columns
from tests.corpus.images.test_dicom import dicom
from tests.corpus.saving import saved, table, zipped
from tests.predicting.trained import TAGGING, submission

STUDIES = range(1, 13)


def image(study, view=0, **fields):
    pixels = np.random.default_rng([study, view]).integers(0, 256, (80, 80), np.uint8)
    header = {"AccessionNumber": f"00{study}", "StudyInstanceUID": f"2.25.{study}", "PatientID": f"p{study}"}
    return dicom(pixels, **header | fields)


def export(name="IM{}", **fields):
    """A study's two files lie far apart: their numbers differ by 12."""
    return {
        name.format(12 * view + 13 - each): image(each, view, **fields) for each in STUDIES for view in (0, 1)
    }


def sheet(header="Accession Number", key="00{}", studies=STUDIES):
    return {"ris.csv": table([header, "Report"], [(key.format(each), f"Report {each}.") for each in studies])}


def reports_by_file(corpus):
    return {
        int(Path(file.shown(corpus.fs)).stem.removeprefix("IM")): split.captions[key]
        for split in corpus.splits.values()
        for key in split.ids
        for file in split.images_of(key)
    }


RIGHT = {12 * view + 13 - each: f"Report {each}." for each in STUDIES for view in (0, 1)}
BOTH_KEYS = table(
    ["Accession", "Study UID", "Report"], [(f"A{n}", f"2.25.{n}", f"Report {n}.") for n in STUDIES]
)
NUMBERED = table(["ID", "Accession #", "Report"], [(f"r{n}", f"00{n}", f"Report {n}.") for n in STUDIES])
FORMS = {
    "by accession": lambda: export() | sheet(),
    "by UID": lambda: export("DICOM/IM{}.dcm") | sheet("StudyInstanceUID", "2.25.{}"),
    "without the zeros": lambda: export() | sheet(key="{}"),
    "with files named like keys": lambda: export("{}.dcm") | sheet(key="{}"),
    "with one accession blank": lambda: export() | {"IM1": image(12, AccessionNumber="")} | sheet(),
    "by its second key": lambda: export(AccessionNumber="") | {"ris.csv": BOTH_KEYS},
    "with numbered rows": lambda: export() | {"ris.csv": NUMBERED},
    "by a column of any name": lambda: export() | sheet("Order No", "2.25.{}"),
    "with a text for each": lambda: export() | {f"reports/00{n}.txt": f"Report {n}." for n in STUDIES},
    "in a zip": lambda: {"export.zip": zipped(export())} | sheet(),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_are_joined_to_the_sheet_by_their_headers(tmp_path, form):
    corpus = open_corpus(saved(tmp_path, FORMS[form]()))
    assert reports_by_file(corpus) == RIGHT and not table_warnings(corpus)
    assert "24 images are joined to 12 studies" in " ".join(corpus.notes)


def test_a_column_of_any_name_can_be_the_key(tmp_path):
    assert (
        reports_by_file(open_corpus(saved(tmp_path, export() | sheet("Auftrag")), Columns(study="Auftrag")))
        == RIGHT
    )


def test_only_the_start_of_each_file_is_read(tmp_path, monkeypatch):
    ends, fetch = [], reading.fetch
    monkeypatch.setattr(reading, "fetch", lambda *given: ends.append(given[3]) or fetch(*given))
    open_corpus(saved(tmp_path, export() | sheet()))
    # To tell what it is, to join it, and once for each study to find its patient.
    assert len(ends) == 24 + 24 + 12 and max(ends) == 4096 < len(image(1))


def test_what_finds_no_partner_is_a_finding(tmp_path):
    warnings = " ".join(table_warnings(open_corpus(saved(tmp_path, export() | sheet(studies=range(2, 14))))))
    assert "1 IDs with no image file: 0013" in warnings and "2 images that no table lists" in warnings


def test_accessions_that_differ_only_in_zeros_are_not_guessed(tmp_path):
    files = export() | {"IM25": image(13, AccessionNumber="01")} | sheet(key="{}")
    assert set(RIGHT) - set(reports_by_file(open_corpus(saved(tmp_path, files)))) == {12, 24}


def test_a_placeholder_in_the_headers_does_not_undo_the_folders(tmp_path):
    files = {f"{each}/IM{each}": image(each, AccessionNumber="1") for each in [*STUDIES, 99]}
    corpus = open_corpus(saved(tmp_path, files | sheet(key="{}")))
    assert reports_by_file(corpus) == {each: f"Report {each}." for each in STUDIES}


def test_results_carry_the_studys_uid(tmp_path, direct):
    rows = [(f"00{n}", ("Mass", "Edema")[n % 2], ("train", "valid", "test")[n % 3]) for n in STUDIES]
    data = saved(tmp_path / "data", export() | {"ris.csv": table(["accession", "Labels", "split"], rows)})
    raycap.run({"steps": TAGGING}, data=data, out=tmp_path / "run", overrides={"tagger.train.epochs": 1})
    stored = pq.read_table(tmp_path / "run/predictions.parquet").to_pylist()
    assert {row["ID"]: row["study_uid"] for row in stored} == {f"00{n}": f"2.25.{n}" for n in (2, 5, 8, 11)}

    new = saved(tmp_path / "new", {"SE1/IM1": image(20), "SE2/IM1": image(20, 1), "SE2/IM2": image(21)})
    raycap.predict(tmp_path / "run", new, out=tmp_path / "out")
    assert list(submission(tmp_path / "out", "concepts")) == ["2.25.20", "2.25.21"]
