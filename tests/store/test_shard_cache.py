"""Rows of remote shards are asked for once on a node, within a limit, and leave nothing behind."""

import gc
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from raycap.errors import InputError
from raycap.store.checksums import Damaged
from raycap.store.folder import Folder
from raycap.store.shards import RowReader, Rows, Shard

VALUES = np.random.default_rng(0).integers(0, 256, (40, 64, 64), np.uint8)
IDS = [f"image {row}" for row in range(len(VALUES))]


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYCAP_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def shards(tmp_path):
    folder = Folder(f"memory://{tmp_path.name}")
    yield written(folder)
    folder.fs.rm(folder.path, recursive=True)


def written(folder):
    shards = [Shard(folder, number, False) for number in range(4)]
    for number, shard in enumerate(shards):
        shard.write(Rows(IDS[10 * number : 10 * number + 10], VALUES[10 * number : 10 * number + 10]))
    return shards


@pytest.fixture
def epoch(monkeypatch):
    """Reads every row on three threads, as training does, and gives the number of requests that it took."""
    asked, cat_file = [], MemoryFileSystem.cat_file

    def counted(self, path, *arguments, **options):
        asked.append(path)
        return cat_file(self, path, *arguments, **options)

    def read(reader):
        asked.clear()
        batches = np.random.default_rng(1).permutation(len(IDS)).reshape(-1, 4)
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(lambda rows: reader.read([IDS[row] for row in rows]), batches))
        assert np.array_equal(found, VALUES[batches])
        return len(asked)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", counted)
    return read


def copies(disk, process="self"):
    """The files on this disk that a process has open, by inode."""
    found = {}
    for link in Path(f"/proc/{process}/fd").iterdir():
        with suppress(OSError):
            if os.readlink(link).startswith(str(disk)):
                found[link.stat().st_ino] = link
    return found


def test_a_second_epoch_and_a_second_worker_ask_the_store_for_nothing(shards, epoch, disk):
    first, second = RowReader(shards), RowReader(shards)
    epoch(first)
    second.read(IDS[:1])
    assert (epoch(first), epoch(second), len(copies(disk))) == (0, 0, 1)


def test_the_limit_holds_for_all_of_a_nodes_caches_together(shards, epoch, disk, monkeypatch):
    limit = int(1.65 * VALUES.nbytes)
    monkeypatch.setenv("RAYCAP_CACHE_GB", str(limit / 2**30))
    readers = [RowReader(shards), RowReader(shards[::-1])]
    for reader in readers:
        epoch(reader)
    assert [epoch(reader) for reader in readers] == [0, 20]
    assert sum(link.stat().st_size for link in copies(disk).values()) <= limit


def test_the_copy_is_private_and_goes_with_its_reader(shards, epoch, disk):
    epoch(reader := RowReader(shards))
    ((copy,), (folder,)) = copies(disk).values(), disk.iterdir()
    assert (stat.S_IMODE(copy.stat().st_mode), stat.S_IMODE(folder.stat().st_mode)) == (0o600, 0o700)
    assert (copy.stat().st_nlink, [note.stat().st_size for note in folder.iterdir()]) == (0, [0])
    del reader
    gc.collect()
    assert (copies(disk), list(folder.iterdir())) == ({}, [])


def test_processes_share_a_copy_and_one_that_is_killed_leaves_none(disk):
    from raycap.store.shard_cache import ShardCache

    program = (
        "from raycap.store.shard_cache import ShardCache\n"
        "cache = ShardCache('abc', [6]); cache.fill(0, lambda *span: b'pixels'); print(flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as other:
        other.stdout.readline()
        assert ShardCache("abc", [6]).read(0, 1, 6) == b"ixels"
        other.kill()
    assert ShardCache("abc", [6]).read(0, 1, 6) is None
    assert [path for path in disk.rglob("*") if path.is_file()] == []


def test_a_damaged_copy_is_passed_over_and_a_damaged_store_is_told(shards, epoch, disk):
    epoch(reader := RowReader(shards))
    (copy,) = copies(disk).values()
    with copy.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(bytes([VALUES[-1, -1, -1] ^ 1]))
    assert epoch(reader) == 1
    shards[3].folder.write(shards[3].name, shards[3].folder.read(shards[3].name)[:-1])
    with pytest.raises(Damaged):
        epoch(reader)


@pytest.mark.parametrize("hindrance", ["turned off", "open to others", "full"])
def test_without_a_cache_rows_come_from_the_store(shards, epoch, disk, monkeypatch, hindrance):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    if hindrance == "turned off":
        monkeypatch.setenv("RAYCAP_CACHE_GB", "0")
    elif hindrance == "full":
        monkeypatch.setattr(os, "pwrite", full)
    else:
        (folder := disk / f"raycap-cache-{os.getuid()}").mkdir()
        folder.chmod(0o755)
    epoch(reader := RowReader(shards))
    assert epoch(reader) == len(IDS)


def test_a_local_store_and_a_single_read_copy_nothing(shards, disk, tmp_path_factory):
    local, once = RowReader(written(Folder(tmp_path_factory.mktemp("store")))), RowReader(shards)
    for reader in (local, local, once):
        assert np.array_equal(reader.read(IDS), VALUES)
    assert list(disk.iterdir()) == []


def test_a_limit_that_is_no_number_is_told(shards, epoch, monkeypatch):
    monkeypatch.setenv("RAYCAP_CACHE_GB", "lots")
    with pytest.raises(InputError, match="RAYCAP_CACHE_GB must be a number of gigabytes"):
        epoch(RowReader(shards))
