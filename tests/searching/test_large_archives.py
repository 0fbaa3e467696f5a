"""The indexes that large archives get, at sizes that NumPy can check."""

from unittest import mock

import numpy as np
import pytest

from raycap.progress import Progress
from raycap.retrieval.thumbnails import SIDE
from raycap.searching import copies, scanning, stored_index
from raycap.store.folder import Folder
from raycap.store.results import Result
from raycap.store.shards import Rows, Shard
from tests.searching.planted import look_for_copies

VECTORS = np.random.default_rng(0).normal(size=(2000, 33)).astype(np.float32)
VECTORS /= np.linalg.norm(VECTORS, axis=1, keepdims=True)


@pytest.fixture
def result(tmp_path, monkeypatch):
    """Its last shard has only a vector with no direction."""
    monkeypatch.setattr(stored_index, "EXACT_UP_TO", 100)
    monkeypatch.setattr(scanning, "_CANDIDATES", 20)
    result = Result(tmp_path / "rows")
    for number, rows in enumerate(np.split(np.arange(len(VECTORS)), 4)):
        Shard(result, number, False).write(Rows(list(map(str, rows)), 3 * VECTORS[rows]))
    Shard(result, 4, False).write(Rows(["nan"], VECTORS[:1] * np.nan))
    result.commit({}, {}, 0)
    return result


def assert_it_finds_the_nearest(result):
    index, ids = stored_index.index_for(result, Progress(False))
    assert len(ids) == len(VECTORS)
    for query in VECTORS[::400]:
        (similarities,), (places,) = index.search(query[None], 5)
        assert similarities == pytest.approx(np.sort(VECTORS @ query)[:-6:-1], abs=1e-3)
        assert similarities == pytest.approx(VECTORS[[int(ids[each]) for each in places]] @ query, abs=1e-3)


def test_an_index_is_built_once_and_again_if_it_is_damaged(result, tmp_path):
    with mock.patch.object(stored_index, "coder_for", wraps=scanning.coder_for) as built:
        for name in (stored_index.CODES, stored_index.VECTORS, stored_index.ABOUT):
            assert_it_finds_the_nearest(result)
            (file := tmp_path / "rows" / name).write_bytes(file.read_bytes()[:-9])
        assert_it_finds_the_nearest(result)
        assert_it_finds_the_nearest(result)
    assert (built.call_count, result.suspects(), result.own_files()) == (4, [], result.files())


def test_a_store_that_cannot_be_written_is_searched_all_the_same(result, monkeypatch):
    writing = Folder.writing

    def refusing(folder, *arguments):
        if folder.address == result.address:
            raise PermissionError
        return writing(folder, *arguments)

    monkeypatch.setattr(Folder, "writing", refusing)
    assert_it_finds_the_nearest(result)


def test_a_gpu_holds_all_the_vectors(result, monkeypatch):
    monkeypatch.setattr("faiss.get_num_gpus", lambda: 1)
    monkeypatch.setattr("faiss.index_cpu_to_all_gpus", moved := mock.Mock(side_effect=lambda index: index))
    assert_it_finds_the_nearest(result)
    assert (moved.call_count, result.exists(stored_index.CODES)) == (1, False)


@pytest.mark.parametrize("exact_up_to", [10, 1000])
def test_a_picture_with_more_copies_than_candidates_is_one_group(exact_up_to, monkeypatch):
    monkeypatch.setattr(copies, "EXACT_UP_TO", exact_up_to)
    random = np.random.default_rng(0)
    pictures = random.integers(20, 200, (100, SIDE, SIDE))
    # Two crowds, in each of which all are nearer to each other than to the other crowd.
    pictures[60:] = pictures[3]
    pictures[80:] += random.integers(-8, 9, (SIDE, SIDE))
    pictures += random.integers(2, size=pictures.shape)
    pictures[[10, 11]] = 0
    groups = copies.groups_of(pictures.astype(np.uint8))
    assert [each.tolist() for each in groups] == [[3, *range(60, 100)], [10, 11]]


def test_resized_and_recompressed_copies_of_real_images_are_found_and_nothing_else(shared):
    assert look_for_copies(sorted((shared / "data/roco-sample/test").iterdir())[:60], 21) == (21, [])
