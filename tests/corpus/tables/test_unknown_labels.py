"""Which cells of a table say nothing about a label."""

import pytest

from raycap.corpus.columnar.column import Column
from raycap.corpus.columnar.unknown import PartlyKnown, together, unknown_in
from raycap.corpus.tables.columns import Columns
from raycap.corpus.tables.labels import table_of
from raycap.store.results import fingerprint
from tests.corpus.saving import saved

ZEROS = "ID,Edema,Mass\na,1,-1\nb,,0\nc,0,0\nd,,\ne,0,1\n"
TICKS = "ID,Edema,Mass\na,1,\nb,,\nc,,1\n"
MENTIONS = "ID,Edema,Mass\na,1,\nb,0,\nc,,-1\nd,,\ne,,1\n"


def table(tmp_path, content, **columns):
    return table_of(saved(tmp_path, {"labels.csv": content}) / "labels.csv", "concepts", Columns(**columns))


def written(labels):
    """Such as "a: Edema Mass?", where a question mark follows an unknown label."""
    rows = (
        [f"{key}:", *row, *(f"{each}?" for each in sorted(unknown_in(row)))] for key, row in labels.items()
    )
    return " ".join(word for row in rows for word in row)


@pytest.mark.parametrize(
    ("content", "columns", "expected"),
    [
        (ZEROS, {}, "a: Edema Mass? b: Edema? c: e: Mass"),
        (ZEROS, {"blank": "negative"}, "a: Edema Mass? b: c: d: e: Mass"),
        (ZEROS, {"uncertain": "positive"}, "a: Edema Mass b: Edema? c: e: Mass"),
        (ZEROS, {"uncertain": "negative", "blank": "negative"}, "a: Edema b: c: d: e: Mass"),
        (TICKS, {}, "a: Edema b: c: Mass"),
        (TICKS, {"blank": "unknown"}, "a: Edema Mass? c: Mass Edema?"),
        (MENTIONS, {}, "a: Edema b: c: Mass? e: Mass"),
        ("ID,Labels\na,Mass\nb,\n", {}, "a: Mass b:"),
        ("ID,Labels\na,Mass\nb,\n", {"blank": "unknown"}, "a: Mass"),
        ("ID,Labels\na,No Finding\nb,\n", {}, "a: No Finding"),
    ],
    ids=range(10),
)
def test_what_is_unknown_and_which_rows_are_unlabelled(tmp_path, content, columns, expected):
    labels = table(tmp_path, content, **columns).values["concepts"]
    assert written(labels) == written({key: labels[key] for key in labels}) == expected
    assert written(Column.of(dict(labels.items()))) == expected


def test_notes_count_the_cells_and_rows(tmp_path):
    notes = " ".join(table(tmp_path, ZEROS + "f,-1,0\n").notes)
    assert "2 labels in" in notes and "are uncertain (-1), and are left out" in notes
    assert "1 labels in" in notes and "are blank, and are left out" in notes and "1 rows of" in notes
    assert "4 labels in" in (note := table(tmp_path, TICKS).notes[-1]) and "count as absent" in note


def test_only_unknown_labels_change_a_fingerprint():
    plain = {"a": ["Edema"], "b": []}
    assert fingerprint(Column.of(plain)) == fingerprint(plain)
    assert fingerprint(Column.of(plain | {"b": PartlyKnown([], ["Edema"])})) != fingerprint(plain)


def test_a_study_has_what_any_image_shows_and_lacks_only_what_all_lack():
    images = [PartlyKnown(["Edema"], ["Mass", "Cyst"]), ["Mass"]]
    assert written({"s": together(images)}) == "s: Edema Mass Cyst?"
