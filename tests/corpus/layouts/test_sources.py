"""Every layout gives what the plain ROCOv2 layout gives."""

import gzip
import hashlib
import io
import struct
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry

from raycap.corpus.corpus import content_of, load_image
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.layouts import archives, parquet_images
from raycap.corpus.layouts.discover import open_corpus, open_images
from raycap.corpus.tables import parquet
from raycap.corpus.tables.columns import Columns
from raycap.errors import InputError
from raycap.storage_retries import StorageError
from raycap.store.digests import Digests
from raycap.store.folder import Folder
from raycap.store.results import fingerprint
from tests.corpus import saving
from tests.corpus.saving import (
    SIZES,
    captions,
    concepts,
    held_by,
    hub_file,
    pictures,
    png,
    rows_of,
    saved,
    table,
    zipped,
)

CLEAN = {split: rows_of(split) for split in SIZES}
NAMES = {"cui_mapping.csv": "CUI,Canonical name\nC1,One\n"}
STRAYS = {".DS_Store": "x", "__MACOSX/train/._im_train_0.png": "x", "train/Thumbs.db": "x"}
CLEF = "ImageCLEFmedical_Caption_2023_"


def each_split(files):
    return {name: content for split in SIZES for name, content in files(split).items()}


def tables(split, folder=""):
    return {
        f"{folder}{split}_captions.csv": captions(split),
        f"{folder}{split}_concepts.csv": concepts(split),
    }


def everything(split):
    rows = [(f"{key}.png", text, ";".join(cuis), split) for key, _, text, cuis in rows_of(split)]
    return table(("File name", "Text", "Concepts", "Split"), rows)


ONE_TABLE = everything("train") + b"".join(
    everything(split).partition(b"\n")[2] for split in ("valid", "test")
)
FOLDERS = each_split(lambda s: tables(s) | pictures(s, f"{s}/")) | NAMES
LAYOUTS = {
    "folders": FOLDERS | STRAYS,
    "zenodo": each_split(lambda s: tables(s) | {f"{s}_images.zip": zipped(pictures(s, f"{s}/") | STRAYS)})
    | NAMES,
    "stored zips": each_split(
        lambda s: tables(s) | {f"{s}.ZIP": zipped(pictures(s, "./"), zipfile.ZIP_STORED)}
    )
    | NAMES,
    "zips beside their folders": FOLDERS | {"train_images.zip": "cut short", "test/test.zip": "cut short"},
    "one zip": {
        "all.zip": zipped({f"roco/{name}": held for name, held in FOLDERS.items()} | {".DS_Store": ""})
    },
    "hub": {
        "README.md": "A data set",
        "data/train-00000-of-00002.parquet": hub_file(CLEAN["train"][:7]),
        "data/train-00001-of-00002.parquet": hub_file(CLEAN["train"][7:][::-1]),
        "data/validation-00000-of-00001.parquet": hub_file(CLEAN["valid"]),
        "data/test-00000-of-00001.parquet": hub_file(CLEAN["test"]),
    }
    | NAMES,
    "hub folders": each_split(lambda s: {f"{s}/0000.parquet": hub_file(CLEAN[s])}) | NAMES,
    "2023": each_split(
        lambda s: {
            f"{CLEF}caption_prediction_{s}_labels.csv": captions(s, ("ID", "caption"), "\t"),
            f"{CLEF}concept_detection_{s}_labels.csv": concepts(s, ("ID", "cuis"), "\t"),
            f"{CLEF}{s}_images.zip": zipped(pictures(s, f"{s}/")),
        }
    )
    | {f"{CLEF}cui_mapping.csv": "C1\tOne\r\n"},
    "2025": each_split(lambda s: tables(s, f"{s}/") | pictures(s, f"{s}/{s}/"))
    | {"cui_names.csv": "CUI,Name\nC1,One\nC2,Name nicht gefunden\n"},
    "2026": each_split(
        lambda s: (
            {f"{s}/captions.csv": captions(s), f"{s}/concepts.csv": concepts(s)} | pictures(s, f"{s}/images/")
        )
    )
    | NAMES,
    "2026 zipped": each_split(
        lambda s: {
            f"{s}.zip": zipped(
                {f"{s}/captions.csv.gz": gzip.compress(captions(s)), f"{s}/concepts.csv": concepts(s)}
                | pictures(s, f"{s}/images/")
            )
        }
    )
    | NAMES,
    "a table for each split": each_split(lambda s: {f"{s}.csv": everything(s)} | pictures(s, "images/"))
    | NAMES,
    "a folder for each split": each_split(lambda s: pictures(s, f"{s}/")) | {"all.csv": ONE_TABLE} | NAMES,
    "a split column": each_split(lambda s: pictures(s, "scans/")) | {"all.csv": ONE_TABLE} | NAMES,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_gives_the_clean_corpus_and_its_fingerprints(tmp_path, layout):
    folder = saved(tmp_path / "data", LAYOUTS[layout])
    corpus = open_corpus(folder / "all.zip" if layout == "one zip" else folder)
    assert held_by(corpus) == CLEAN
    assert (corpus.names, corpus.notes) == ({"C1": "One"}, [])
    assert not any(split.unlisted for split in corpus.splits.values())
    pairs = sorted((key, hashlib.sha256(content).hexdigest()) for key, content, _, _ in CLEAN["train"])
    expected = hashlib.sha256("".join(f"{key}\0{digest}\0" for key, digest in pairs).encode()).hexdigest()
    assert Digests(Folder(tmp_path / "store")).of(corpus.fs, corpus.splits["train"].files) == expected


def test_the_digests_of_plain_files_keep_their_stored_names(tmp_path):
    corpus = open_corpus(saved(tmp_path / "data", FOLDERS))
    files = corpus.splits["test"].files
    Digests(Folder(tmp_path)).of(corpus.fs, files)
    listing = sorted((key, (file.path, file.size, file.stamp)) for key, file in files.items())
    assert (tmp_path / f"digests/{fingerprint(listing)}.json").exists()


def test_manual_concepts_are_found_beside_the_images(tmp_path):
    files = LAYOUTS["2026"] | {"valid/concepts_manual.csv": "ID,CUIs\nim_valid_1,C9\n"}
    assert open_corpus(saved(tmp_path, files)).splits["valid"].manual == {"im_valid_1": ["C9"]}


class Hub(MemoryFileSystem):
    """Stands in for the hub, which lists a hash and no time. It counts the bytes that are fetched."""

    protocol, store, pseudo_dirs, fetched = "hf", {}, [""], []

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("hf://"))

    def ls(self, path, detail=True, **options):
        entries = super().ls(path, detail, **options)
        for entry in entries if detail else ():
            if entry.pop("created", None):
                entry["blob_id"] = hashlib.sha1(self.store[entry["name"]].getvalue()).hexdigest()
        return entries

    def _open(self, path, mode="rb", **options):
        return (
            io.BytesIO(self.store[path].getvalue()) if mode == "rb" else super()._open(path, mode, **options)
        )

    def cat_file(self, path, start=None, end=None, **options):
        self.fetched.append(len(content := super().cat_file(path, start, end)))
        return content


@pytest.fixture
def hub(monkeypatch):
    monkeypatch.setitem(_registry, "hf", Hub)

    def upload(files):
        for name, content in files.items():
            held = content.encode() if isinstance(content, str) else content
            fsspec.filesystem("hf").pipe_file(f"/datasets/lab/roco/{name}", held)
        return "hf://datasets/lab/roco"

    yield upload
    Hub.store.clear()


@pytest.mark.parametrize("layout", ["hub", "zenodo", "2026 zipped"])
def test_a_layout_at_an_address(hub, layout):
    assert held_by(open_corpus(hub(LAYOUTS[layout]))) == CLEAN


def test_a_change_on_the_hub_is_noticed_at_the_same_size(hub):
    stamps = {open_images(hub({"a.png": content})).splits["new"].files["a"].stamp for content in (b"1", b"2")}
    assert len(stamps) == 2


def test_a_member_takes_one_small_request_and_no_directory(hub, monkeypatch):
    corpus = open_images(hub({"many.zip": zipped({f"{n}.png": png(n) for n in range(300)})}))
    monkeypatch.setattr(zipfile, "ZipFile", None)
    Hub.fetched.clear()
    assert content_of(corpus.fs, corpus.splits["new"].files["123"]) == png(123)
    assert len(Hub.fetched) == 1 and Hub.fetched[0] < 1000


def test_zip64_and_long_headers(tmp_path):
    name = "folder/" * 100 + "a.png"
    with (
        zipfile.ZipFile(tmp_path / "a.zip", "w") as archive,
        archive.open(name, "w", force_zip64=True) as member,
    ):
        member.write(png(1))
    corpus = open_images(tmp_path / "a.zip")
    assert content_of(corpus.fs, corpus.splits["new"].files["a"]) == png(1)


def test_a_damaged_member_is_rejected_alone(tmp_path):
    content = bytearray(zipped({"a.png": png(1), "b.png": png(2)}, zipfile.ZIP_STORED))
    content[100] ^= 1
    corpus = open_images(saved(tmp_path, {"x.zip": bytes(content)}))
    files = corpus.splits["new"].files
    with pytest.raises(Unreadable, match="damaged zip member"):
        content_of(corpus.fs, files["a"])
    assert content_of(corpus.fs, files["b"]) == png(2)


@pytest.mark.parametrize(("claimed", "reason"), [(None, "more than 1,000,000 bytes"), (500, "damaged")])
def test_a_zip_bomb_is_refused_in_little_memory(tmp_path, monkeypatch, claimed, reason):
    monkeypatch.setattr(archives, "MAX_MEMBER_BYTES", 10**6)
    content = bytearray(zipped({"a.png": bytes(30_000_000)}))
    if claimed:
        struct.pack_into("<I", content, content.rindex(b"PK\x01\x02") + 24, claimed)
    corpus = open_images(saved(tmp_path, {"x.zip": bytes(content)}))
    tracemalloc.start()
    with pytest.raises(Unreadable, match=reason):
        load_image(corpus.fs, corpus.splits["new"].files["a"], 16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


def locked():
    content = bytearray(zipped({"a.png": png(1)}))
    content[content.rindex(b"PK\x01\x02") + 8] |= 1
    return bytes(content)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.zip": zipped({"a.png": png(1)})[:-30]}, r"train\.zip is not a whole zip"),
        ({"train.zip": locked()}, "needs a password"),
        ({"train.zip": zipped({"a.png": png(1)}, zipfile.ZIP_BZIP2)}, "another method than Deflate"),
        ({"train.parquet": hub_file(CLEAN["test"])[:-9]}, "not a whole Parquet file"),
        ({"train.parquet": saving.parquet({"a": [1], "b": [2]})}, "no column of images.*a, b"),
        ({"train.parquet": hub_file(CLEAN["test"] * 2)}, "row 5: the ID im_test_0 is on row 1"),
        (
            {"a.parquet": hub_file(CLEAN["test"]), "b.parquet": hub_file(CLEAN["test"])},
            r"b\.parquet, row 1.*a\.parq",
        ),
        (
            {"a.parquet": saving.parquet({"image": [png(1)], "caption": [["a", "b"]]})},
            "row 1: 'caption' is a list",
        ),
        (
            {"a.parquet": saving.parquet({"image": [png(1)], "caption": ["a" * 140_000]})},
            "row 1: the caption has more",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_container_names_the_cause(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        open_corpus(saved(tmp_path, files))


def test_each_row_group_is_read_once_and_none_on_opening(tmp_path, monkeypatch):
    reads, read = [], pq.ParquetFile.read_row_group
    monkeypatch.setattr(pq.ParquetFile, "read_row_group", lambda *a, **k: reads.append(a[1]) or read(*a, **k))
    corpus = open_images(saved(tmp_path, {"a.parquet": hub_file(CLEAN["train"])}) / "a.parquet")
    assert reads == []
    monkeypatch.setattr(parquet_images, "_KEPT_BYTES", 0)
    # With so little kept, threads that overtake each other would read a group again.
    monkeypatch.setattr("raycap.store.digests.ThreadPoolExecutor", lambda _: ThreadPoolExecutor(1))
    Digests(Folder(tmp_path / "store")).of(corpus.fs, corpus.splits["new"].files)
    assert sorted(reads) == [0, 1, 2]


def test_parquet_with_its_own_columns_large_cells_and_a_gap(tmp_path):
    contents = [np.random.default_rng(n).bytes(3000) for n in range(2500)]
    columns = {
        "Scan": [{"bytes": each} for each in (*contents, None)],
        "No": range(2501),
        "Report": ["x"] * 2501,
    }
    saved(tmp_path, {"test.parquet": saving.parquet(columns, 5000)})
    corpus = open_corpus(tmp_path, Columns(id="no", image="scan", captions="report"))
    files = corpus.splits["test"].files
    assert [content_of(corpus.fs, files[str(n)]) for n in range(2500)] == contents
    with pytest.raises(Unreadable, match="holds no image"):
        content_of(corpus.fs, files["2500"])


def test_parquet_without_ids_is_named_by_path_or_row(tmp_path):
    images = [{"bytes": png(1), "path": "scan.png"}, {"bytes": png(2), "path": None}]
    saved(tmp_path, {"test.parquet": saving.parquet({"image": images, "caption": [None, None]})})
    split = open_corpus(tmp_path).splits["test"]
    assert (split.ids, split.captions) == (["scan", "test_2"], None)


def test_too_large_a_row_group_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "MAX_GROUP_BYTES", 500)
    with pytest.raises(InputError, match="row group of more than 500 bytes"):
        open_corpus(saved(tmp_path, {"test.parquet": hub_file(CLEAN["test"])}))


def test_a_damaged_row_group_is_rejected(tmp_path):
    content = bytearray(hub_file(CLEAN["test"]))
    content[4:40] = b"\xff" * 36
    corpus = open_corpus(saved(tmp_path, {"test.parquet": bytes(content)}))
    with pytest.raises(Unreadable, match="damaged Parquet"):
        content_of(corpus.fs, corpus.splits["test"].files["im_test_0"])


def test_a_refusal_by_the_storage_is_no_reject(hub, monkeypatch):
    class Refusing(io.BytesIO):
        def read(self, *_):
            raise OSError("Forbidden")

    corpus = open_corpus(hub({"test.parquet": hub_file(CLEAN["test"])}))
    monkeypatch.setattr(Hub, "_open", lambda self, path, **_: Refusing(self.store[path].getvalue()))
    with pytest.raises(StorageError, match="Forbidden"):
        content_of(corpus.fs, corpus.splits["test"].files["im_test_0"])
