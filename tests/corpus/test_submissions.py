import csv
import io
import re
import unicodedata
import zipfile

from hypothesis import given
from hypothesis import strategies as st

from raycap.corpus.submissions import header_of, lines_of, rejects_table, zipped


def submission(task, order, predictions):
    return "".join(
        [header_of(task, False), *lines_of(task, ((key, predictions.get(key)) for key in order))]
    ).encode()


def checked_rows(content, header, order):
    """The 2026 checker's rules, which read physical lines."""
    first, *lines = content.decode().splitlines()
    assert first == header
    rows = [next(csv.reader([line], strict=True)) for line in lines]
    assert all(len(row) == 2 for row in rows)
    assert [row[0] for row in rows] == list(order)
    if header == "ID,CUIs":
        for _, field in rows:
            assert re.fullmatch(r"(C\d+(;C\d+){0,99})?", field)
            assert len(set(field.split(";"))) == len(field.split(";"))
    else:
        assert all(caption.strip() for _, caption in rows)
    return dict(rows)


@given(st.text(st.characters(codec="utf-8")))
def test_any_caption_makes_one_valid_row(caption):
    rows = checked_rows(submission("captions", ["b", "a"], {"a": [caption]}), "ID,Caption", ["b", "a"])
    printed = "".join(" " if unicodedata.category(each) == "Cc" else each for each in caption)
    assert rows["a"].split() == (printed.split() or rows["b"].split())
    assert not rows["a"].startswith(("=", "+", "-", "@"))


def test_concepts_are_unique_and_the_best_hundred():
    many = [f"C{number}" for number in range(150)]
    rows = checked_rows(submission("concepts", ["a", "b"], {"a": ["C0", *many]}), "ID,CUIs", ["a", "b"])
    assert rows == {"a": ";".join(many[:100]), "b": ""}


def test_the_zip_holds_only_the_submission():
    archive = zipfile.ZipFile(io.BytesIO(zipped(b"ID,CUIs\n")))
    assert {name: archive.read(name) for name in archive.namelist()} == {"submission.csv": b"ID,CUIs\n"}


def test_a_rejected_id_is_not_a_formula():
    assert rejects_table([("=1+1", "empty file")]) == b"ID,reason\n'=1+1,empty file\n"
