import os

import numpy as np
import pytest

from raycap.corpus.layouts.walking import list_files
from raycap.errors import InputError, RaycapError
from raycap.files import locate
from raycap.store.digests import Digests
from raycap.store.folder import Folder
from raycap.store.results import result_for
from raycap.store.shards import RowReader, Rows, Shard, read_all


@pytest.fixture(params=["disk", "memory"])
def folder(request, tmp_path):
    return Folder(tmp_path / "a [b]*" if request.param == "disk" else f"memory://{tmp_path.name}")


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32])
def test_array_rows_are_found_by_id(folder, dtype):
    values = np.arange(5 * 6).reshape(5, 2, 3).astype(dtype)
    shards = [Shard(folder, number, False) for number in range(3)]
    shards[0].write(Rows(["a", "é"], values[:2]))
    shards[1].write(Rows([], np.zeros(0, np.float32)))
    shards[2].write(Rows(["c", "d", "e"], values[2:]))
    assert np.array_equal(RowReader(shards).read(["e", "a", "é", "e"]), values[[4, 0, 1, 4]])
    rows = read_all(shards, only={"é", "d"})
    assert (rows.ids, rows.values.tolist()) == (["é", "d"], values[[1, 3]].tolist())


def test_text_rows_come_back(folder):
    rows = Rows(["007", "b"], [["one", "two"], []])
    Shard(folder, 0, True).write(rows)
    assert Shard(folder, 0, True).read() == rows


def test_a_shard_cannot_lose_rows(folder):
    with pytest.raises(ValueError, match="2 images went in, and 1 rows"):
        Shard(folder, 0, True).write(Rows(["a", "b"], [["one"]]))


def test_a_failed_write_leaves_the_old_file_and_commit_sweeps_up(tmp_path, monkeypatch):
    result = result_for(Folder(tmp_path), "kind", {"a": 1})
    result.write("file", b"old")

    def full(descriptor):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(RaycapError, match="No space left"):
        patch.setattr(os, "fsync", full)
        result.write("file", b"new")
    assert (result.read("file"), result.is_stored) == (b"old", False)
    (tmp_path / result.name / f".file.{'0' * 32}.partial").touch()
    result.commit({"a": 1}, {"fact": 2}, 0.1)
    assert (result.names(), result.facts) == ({"file", "result.json"}, {"fact": 2})


def test_removing_a_folder_spares_its_neighbours(folder):
    for name in ("gone/deep/.file", "gone/file", "kept"):
        folder.write(name, b"")
    folder.remove("gone")
    assert folder.names() == {"kept"}


def test_a_newer_format_is_refused(folder):
    folder.write("record.json", b'{"format": 99}')
    with pytest.raises(InputError, match="format 99"):
        folder.read_record("record.json")


def test_a_listing_follows_links_and_takes_a_file_for_itself(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/weights.pt").write_bytes(b"four")
    (tmp_path / "folder").symlink_to(tmp_path / "real")
    (tmp_path / "file.pt").symlink_to(tmp_path / "real/weights.pt")
    for given, found in (("real/weights.pt",) * 2, ("file.pt",) * 2, ("folder", "folder/weights.pt")):
        assert [file[:2] for file in list_files(*locate(tmp_path / given))] == [(str(tmp_path / found), 4)]


def test_a_digest_follows_content_and_not_place(tmp_path):
    def digest(name, content):
        (tmp_path / name).mkdir(exist_ok=True)
        (tmp_path / name / "image").write_bytes(content)
        fs, root = locate(tmp_path / name)
        return Digests(Folder(tmp_path / "store")).of(fs, {"image": next(iter(list_files(fs, root)))})

    assert digest("here", b"one") == digest("there", b"one") != digest("here", b"two")
