import io
import json
import os
import shutil
import tarfile
from unittest import mock

import fsspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

from raycap.api.given_tables import as_place
from raycap.cli.main import app
from raycap.corpus.checks.describe import check
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import content_of
from raycap.corpus.extra.lookup import column_of
from raycap.corpus.image_tables import stretches
from raycap.corpus.image_tables.spans import Span
from raycap.corpus.image_tables.tar_members import members_in
from raycap.corpus.layouts.discover import open_corpus, open_images
from raycap.corpus.tables.columns import USUAL, Columns
from raycap.errors import InputError
from raycap.job.new_images import new_images
from raycap.progress import Progress
from tests.corpus.image_tables.forms import FORMS, as_csv, hugging_face, records, without
from tests.corpus.saving import SIZES, held_by, png, rows_of, saved, tarred


def opened(data, folder, columns=USUAL):
    with as_place(data, folder / "out", columns) as place:
        return open_corpus(place, columns)


def rows_in(corpus, task="captions"):
    return {key: value for split in corpus.splits.values() for key, value in split.labels(task).items()}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_the_rows_of_the_folder(form, source, tmp_path):
    with as_place(FORMS[form](source, tmp_path / "data"), tmp_path / "out") as place:
        corpus, images = open_corpus(place), new_images(place, Progress(False))
    assert held_by(corpus) == {split: rows_of(split) for split in SIZES}
    assert [note.rpartition(": ")[2] for note in corpus.notes] == ["size."] * (form == "shards")
    found = {key: content_of(images.fs, file) for key, file in images.splits["new"].files.items()}
    assert found == {key: image for split in SIZES for key, image, _, _ in rows_of(split)}


def sample_tar(rows):
    members = {f"{n}.png": row["image"] for n, row in enumerate(rows)}
    return tarred(members | {f"{n}.json": json.dumps(row) for n, row in enumerate(without(rows, "image"))})


def saved_data_set(rows, folder):
    hugging_face(rows).save_to_disk(folder)
    return folder


KINDS = {
    "pandas": ("bytes", lambda rows, folder: pd.DataFrame(rows)),
    "arrow": ("path", lambda rows, folder: pa.Table.from_pylist(rows)),
    "csv": ("path", lambda rows, folder: saved(folder, {"a.csv": as_csv(rows, "image")}) / "a.csv"),
    "save_to_disk": ("bytes", saved_data_set),
    "tar": ("bytes", lambda rows, folder: saved(folder, {"a.tar": sample_tar(rows)})),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_repeated_id_is_refused_even_where_the_labels_agree(kind, source, tmp_path):
    image, made = KINDS[kind]
    rows = records(source, image)
    rows[4] = rows[1] | {"image": rows[4]["image"]}
    with pytest.raises(InputError, match=r"(row 5|line 6): the ID im_train_10 is on (row 2|line 3) already"):
        opened(made(rows, tmp_path / "data"), tmp_path)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "tar"])
def test_a_null_image_is_named_and_rejected(kind, source, tmp_path):
    image, made = KINDS[kind]
    rows = records(source, image)
    rows[1]["image"] = None
    corpus = opened(made(rows, tmp_path / "data"), tmp_path)
    assert [note.rpartition(" have ")[2] for note in corpus.notes] == ["a null or empty image: im_train_10"]
    assert check(corpus)["rejects"] == [
        {"split": "train", "ID": "im_train_10", "reason": "the table's row holds no image"}
    ]


@pytest.mark.parametrize("kind", KINDS)
def test_a_missing_column_is_named_beside_those_that_are_there(kind, source, tmp_path):
    image, made = KINDS[kind]
    data = made(without(records(source, image), "caption", "cuis"), tmp_path / "data")
    with pytest.raises(InputError, match=r"columns.captions: .* has no column 'Befund'. It has: ID, split"):
        opened(data, tmp_path, Columns(captions="Befund"))
    assert "holds no captions or CUIs. It has: ID, split" in opened(data, tmp_path).notes[0]


@pytest.mark.parametrize("kind", KINDS)
def test_a_patients_column_keeps_images_together_and_any_column_can_be_asked_for(kind, source, tmp_path):
    image, made = KINDS[kind]
    rows = without(records(source, image), "split")
    for row in rows if image == "path" else ():
        row["image"] = shutil.copy(row["image"], tmp_path)  # Out of the folders that name the splits.
    rows = [row | {"Pat No": f"{n % 6}", "site": f"ward {n}"} for n, row in enumerate(rows)]
    corpus = opened(made(rows, tmp_path / "data"), tmp_path)
    homes = {key: name for name, split in corpus.splits.items() for key in split.ids}
    assert len({(row["Pat No"], homes[row["ID"]]) for row in rows}) == 6
    assert "made by 6 groups" in corpus.notes[0]
    sites = {key: site for name in corpus.splits for key, site in column_of(corpus, name, "site").items()}
    assert sites == {row["ID"]: row["site"] for row in rows}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (
            pd.DataFrame({"ID": ["a"], "scan": [png(0)]}),
            "No column of the table holds images.* It has: ID, scan",
        ),
        (pd.DataFrame({"image": [None, np.nan]}), "holds no image: its column 'image' is null or empty"),
        (pd.DataFrame({"image": []}), "no rows in the table"),
        (pd.DataFrame({"image": [7]}), "not int"),
        (pd.DataFrame({"image": [np.zeros(3)]}), "The column 'image' of the table holds an array of float64"),
        (pd.DataFrame({"image": [[png(0), png(1)]]}), "lists 2 values as its image"),
        (pd.DataFrame({"image": [png(0)], "caption": [["a", "b"]]}), "'caption' holds lists"),
        (
            pd.DataFrame({"image": [png(0)], "caption": [{"a": 1}]}),
            "'caption' holds neither text nor numbers",
        ),
        (pd.DataFrame({"image": [png(0)] * 2, "ID": [None, "a"]}), "the table, row 1: the ID is empty"),
        (
            pd.DataFrame([[png(0), "a", "b"]], columns=["image", "text", "text"]),
            "Two columns .* named 'text'",
        ),
        (pd.DataFrame({"path": ["/not/there.png"]}), "None of the paths in the table .* /not/there.png"),
        (pd.DataFrame({"path": ["/a.png", "memory://b/c.png"]}), "different kinds of storage"),
        (pd.DataFrame({"path": ["zip://a.png::/b.zip"]}), "not a plain path or address"),
        ({"holdout": pd.DataFrame({"image": [png(0)]})}, "has a DataFrame under 'holdout'"),
        ({"image": [png(0)]}, "has a list under 'image'"),
    ],
)
def test_a_bad_table_is_refused_with_the_cause_and_leaves_no_copy(data, message, tmp_path):
    with pytest.raises(InputError, match=message):
        opened(data, tmp_path)
    assert not (tmp_path / "out").exists()


def test_pixels_are_kept_exactly_and_rows_without_ids_are_numbered(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (3, 8, 6, 3), np.uint8)
    tables = (
        pd.DataFrame({"image": [pixels[0], Image.fromarray(pixels[1]), pixels[2]]}),
        pa.table({"image": pa.FixedShapeTensorArray.from_numpy_ndarray(pixels)}),
    )
    for table in tables:
        corpus = opened(table, tmp_path)
        files = corpus.splits["test"].files
        assert list(files) == ["0", "1", "2"] and "each row's ID is its position" in corpus.notes[0]
        found = [np.array(Image.open(io.BytesIO(content_of(corpus.fs, file)))) for file in files.values()]
        assert np.array_equal(found, pixels)


def test_bytes_beside_their_paths_have_the_ids_and_patients_that_the_folder_has(tmp_path):
    files = {f"patient{n // 2}/view{n % 2}.png": png(n) for n in range(8)}
    folder = saved(tmp_path / "ward", files)
    table = pa.table({"bytes": list(files.values()), "path": [str(folder / name) for name in files]})
    own, theirs = opened(table, tmp_path).splits["test"], open_corpus(folder).splits["test"]
    assert list(own.ids) == list(theirs.ids) and dict(own.patients) == dict(theirs.patients) != {}


def test_hugging_faces_class_labels_are_read_by_their_names(tmp_path):
    import datasets

    names = datasets.ClassLabel(names=["Normal", "Fracture, old"])
    rows = [{"image": png(n), "label": label} for n, label in enumerate([0, 1, 1, 0])]
    data = hugging_face(rows).cast_column("label", names)
    data.save_to_disk(tmp_path / "saved")
    # An earlier save with more shards leaves files that state.json no longer lists.
    (tmp_path / "saved" / "data-00001-of-00002.arrow").write_bytes(b"stale")
    expected = {"0": ["Normal"], "1": ["Fracture, old"], "2": ["Fracture, old"], "3": ["Normal"]}
    assert rows_in(opened(data, tmp_path), "concepts") == expected
    assert rows_in(open_corpus(tmp_path / "saved"), "concepts") == expected


def test_a_mapping_may_name_the_labels(source, tmp_path):
    names = pd.DataFrame({"CUI": ["C1"], "Name": ["Chest, left"]})
    corpus = opened({"train": pd.DataFrame(records(source)), "cui_mapping": names}, tmp_path)
    assert corpus.names == {"C1": "Chest, left"} and list(corpus.splits) == list(SIZES)


@pytest.mark.parametrize("form", ["shards", "save_to_disk"])
def test_images_are_read_in_place_from_other_storage(form, source, tmp_path):
    fs, address = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    fs.put(f"{FORMS[form](source, tmp_path)}/", address, recursive=True)
    assert held_by(open_corpus(address)) == {split: rows_of(split) for split in SIZES}
    fs.rm(address, recursive=True)


def test_a_list_names_the_paths_that_lead_nowhere(source, tmp_path):
    paths = [str(path) for path in sorted(source.glob("test/*"))]
    saved(tmp_path, {"paths.txt": "\r\n".join([*paths, "", "/not/there.png"])})
    corpus = open_images(tmp_path / "paths.txt")
    assert list(corpus.splits["new"].ids) == [*(row[0] for row in rows_of("test")), "there"]
    assert corpus.notes == [f"1 paths in {tmp_path}/paths.txt lead to no file: /not/there.png"]


def test_a_samples_files_share_their_name_up_to_its_first_dot(tmp_path):
    members = {"a.input.png": png(0), "a.caption.txt": "One", "1.2.3.png": png(1), "1.2.3.caption": "Two"}
    members |= {"1.2.3.seg.png": png(2), "c.front.png": png(3), "c.side.png": png(4), "c.caption": "Three"}
    saved(tmp_path, {"0.tar": tarred(members)})
    corpus = open_corpus(tmp_path)
    assert rows_in(corpus) == {"a": "One", "1.2.3": "Two", "c": "Three"}
    assert any(note.endswith("are left out: 1.2.3.seg.png") for note in corpus.notes)
    assert sum(len(split.images_of("c")) for split in corpus.splits.values()) == 2


WHOLE = tarred({"a.png": png(0), "a.txt": "A", "b.png": png(1), "b.txt": "B"}, tarfile.USTAR_FORMAT)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"0.tar": WHOLE[:700]}, "0.tar is not a whole tar file"),
        ({"0.tar": WHOLE[:2048]}, "0.tar is not a whole tar file"),
        ({"0.tar": b""}, "0.tar is not a whole tar file"),
        ({"0.tar": WHOLE[:1030] + b"x" + WHOLE[1031:]}, "0.tar is damaged at byte 1,024"),
        ({"0.tar": WHOLE, "1.tar": WHOLE}, "1.tar, row 1: the ID a is on a row of .*0.tar already"),
        ({"0.tar": WHOLE + WHOLE}, "0.tar, row 3: the ID a is on row 1 already"),
        ({"0.tar": tarred({"a.png": png(0), "a.json": "{"})}, "0.tar/a.json is not JSON"),
        ({"0.tar.gz": b""}, "Run gunzip"),
    ],
)
def test_bad_shards_are_refused_with_the_cause(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        open_corpus(saved(tmp_path, files))


NAMES = st.lists(st.text("ab é=.", min_size=1, max_size=45), min_size=1, max_size=4).map("/".join)


@settings(max_examples=40)
@given(
    st.dictionaries(NAMES, st.binary(max_size=1100), max_size=4),
    st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
)
def test_members_are_those_that_tarfile_wrote(files, form):
    content = tarred(files, form)
    found = members_in(io.BytesIO(content), len(content), "a.tar")
    assert {name: content[offset : offset + size] for name, offset, size in found} == files


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 200), st.integers(0, 56)), max_size=12))
def test_stretches_give_each_spans_own_bytes_in_any_order(places):
    held = {"/stretches/0": bytes(range(256)), "/stretches/1": bytes(range(256))[::-1]}
    fs = mock.Mock(protocol=("memory",), cat_file=lambda path, start, end: held[path][start:end])
    files = [ImageFile(f"/stretches/{file}", size, "", Span(start, "")) for file, start, size in places]
    with mock.patch.multiple(stretches, _MOST_BYTES=48, _GAP=8):
        reader = stretches.Stretches(fs, files)
    expected = [held[file.path][file.inside.offset :][: file.size] for file in files]
    assert list(map(reader.content_of, files)) == expected


def test_check_takes_a_list_of_paths_for_a_corpus_and_not_for_a_submission(source, tmp_path):
    result = CliRunner().invoke(app, ["check", str(FORMS["csv"](source, tmp_path)), "--json"])
    assert {name: each["images"] for name, each in json.loads(result.stdout)["splits"].items()} == SIZES


def test_a_hard_link_in_a_tar_file_is_an_image_too(tmp_path):
    folder = saved(tmp_path / "images", {"a.png": png(0)})
    os.link(folder / "a.png", folder / "b.png")
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        archive.add(folder, "images")
    corpus = open_images(tmp_path / "0.tar")
    assert {key: content_of(corpus.fs, file) for key, file in corpus.splits["new"].files.items()} == {
        "a": png(0),
        "b": png(0),
    }


def test_a_null_in_place_of_a_list_leaves_its_row_unlabelled(tmp_path):
    given = pa.table({"ID": [*"abc"], "image": [png(0)] * 3, "concepts": [["Mass"], [], None]})
    corpus = opened(given.append_column("split", pa.array(["train"] * 3)), tmp_path)
    assert rows_in(corpus, "concepts") == {"a": ["Mass"], "b": []}
