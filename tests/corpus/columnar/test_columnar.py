"""The Arrow columns, against the lists and dicts that they stand for."""

import os
import pickle
import re
import tracemalloc
from queue import Queue

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from raycap.corpus.columnar.arrays import texts
from raycap.corpus.columnar.column import Column
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.columnar.natural_order import natural, natural_order
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.corpus import Split
from raycap.corpus.layouts import status
from raycap.corpus.layouts.archives import Member
from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.layouts.parquet_images import Cell
from raycap.corpus.stamps import stamped
from raycap.store.results import fingerprint
from tests.corpus.saving import saved, table

QUICK = settings(max_examples=40, deadline=None, derandomize=True)
KEYS = st.text("ab_é0019 /.", min_size=1, max_size=6)
SMALL = st.integers(0, 9)


@QUICK
@given(st.lists(KEYS, unique=True))
def test_numbers_in_ids_sort_by_their_value(keys):
    def by_value(key):
        return [int(part) if part.isdigit() else part for part in re.split(r"(\d+)", key)], key

    assert (
        [keys[row] for row in natural_order(texts(keys))]
        == sorted(keys, key=by_value)
        == sorted(keys, key=natural)
    )


def test_an_id_of_5000_digits_sorts_last():
    assert natural_order(texts(["1" * 5000, "9", "10"])).tolist() == [1, 2, 0]


@QUICK
@given(
    st.dictionaries(KEYS, st.text(max_size=4)) | st.dictionaries(KEYS, st.lists(KEYS, max_size=3)),
    st.lists(KEYS, unique=True),
)
def test_a_column_reads_like_its_dict_and_has_its_fingerprint(values, others):
    ids = list(dict.fromkeys([*others, *list(values)[::2]]))
    kept = {key: value for key, value in values.items() if key in ids}
    whole = pickle.loads(pickle.dumps(Column.of(values)))
    for column, wanted in ((whole, values), (whole.moved_to(Texts(ids)), kept)):
        assert list(column.items()) == list(wanted.items()) and fingerprint(column) == fingerprint(wanted)
        assert [column.get(key) for key in ids] == [wanted.get(key) for key in ids]
    assert Texts(ids) == ids and Texts(ids)[1::2] == ids[1::2] and fingerprint(Texts(ids)) == fingerprint(ids)


@QUICK
@given(
    st.dictionaries(
        KEYS, st.tuples(st.sampled_from(["{}.jpg", "{}.jpeg", "x/{}.png", "\udcff{}", None]), SMALL)
    ),
    st.none()
    | st.builds(Cell, SMALL, SMALL, KEYS)
    | st.builds(Member, SMALL, KEYS, SMALL, st.booleans(), SMALL),
)
def test_a_split_gives_back_the_files_that_it_was_given(forms, inside):
    files = {
        key: ImageFile(f"/data/{form.format(key)}", size, f"stamp {size}", inside if size % 2 else None)
        for key, (form, size) in forms.items()
        if form
    }
    split = pickle.loads(pickle.dumps(Split(list(forms), files)))
    assert dict(split.files.items()) == files == {key: split.files[key] for key in files}
    assert split.file_table.lacking() == [key for key in forms if key not in files]


def test_a_listed_file_has_the_stamp_that_it_has_alone(tmp_path):
    saved(
        tmp_path,
        {"test/a.png": b"1", "test/old.jpeg": b"22", "test_captions.csv": "ID,Caption\na,x\ngone,x\nold,x"},
    )
    os.utime(tmp_path / "test/old.jpeg", (-5, -5))
    corpus = open_corpus(tmp_path)
    paths = [f"{tmp_path}/test/{name}" for name in ("a.png", "old.jpeg")]
    assert list(corpus.splits["test"].files.values()) == [stamped(corpus.fs, path, {}) for path in paths]


def test_a_corpus_takes_under_130_bytes_an_image_beside_its_captions(tmp_path):
    ids, caption = [f"ROCOv2_2023_test_{number:07}" for number in range(3000)], "x" * 140
    tables = {
        "test_captions.csv": table(["ID", "Caption"], ([key, caption] for key in ids)),
        "test_concepts.csv": table(["ID", "CUIs"], ([key, "C0000001;C0000002;C0000003"] for key in ids)),
    }
    saved(tmp_path, tables | {"test/.image": b""})
    for key in ids:
        os.link(tmp_path / "test/.image", tmp_path / f"test/{key}.jpg")
    corpus, before = open_corpus(tmp_path), pa.total_allocated_bytes()
    tracemalloc.start()
    again = open_corpus(tmp_path)
    held = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(False, "*/rows.py")]).traces
    tracemalloc.stop()
    taken = sum(each.size for each in held) + pa.total_allocated_bytes() - before
    assert again.splits["test"].ids == corpus.splits["test"].ids == ids
    # A growing buffer reserves up to an eighth more, which it never touches.
    assert taken / len(ids) < 130 + len(caption) * 9 / 8


def test_a_slow_opening_says_what_it_does(monkeypatch):
    monkeypatch.setattr(status, "_FIRST_SECONDS", 0)
    monkeypatch.setattr(status, "_EVERY_SECONDS", 0.01)
    with status.told((said := Queue()).put, "Opening") as now:
        assert said.get(timeout=60) == "Opening"
        now.doing = "Listing"
        assert "Listing" in iter(lambda: said.get(timeout=60), None)
