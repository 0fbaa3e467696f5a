from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsRegressor

from raycap.concepts.taggers.knn import neighbour_scores
from raycap.retrieval.approximate import build, opened
from raycap.retrieval.index import COPY, Index
from raycap.retrieval.settings import Indexing


def index_of(vectors):
    index = Index(vectors.shape[1])
    index.add([f"train{row}" for row in range(len(vectors))], vectors)
    return index


@given(st.integers(0, 1000), st.integers(1, 10), st.sampled_from([None, 0.2]))
def test_knn_scores_are_scikit_learns(seed, count, temperature):
    rng = np.random.default_rng(seed)
    bank, queries, gold = rng.normal(size=(30, 8)), rng.normal(size=(5, 8)), rng.random((30, 4)) < 0.4
    weights = (lambda distances: np.exp(-distances / temperature)) if temperature else "uniform"
    expected = (
        KNeighborsRegressor(count, weights=weights, metric="cosine").fit(bank, gold * 1.0).predict(queries)
    )
    found = index_of(bank).search(list("abcde"), queries, count)
    scores = neighbour_scores(found, [np.flatnonzero(row) for row in gold], 4, temperature)
    assert scores == pytest.approx(expected, abs=1e-5)


def test_the_query_and_its_many_copies_are_passed_over():
    others = np.random.default_rng(0).normal(size=(4, 64))
    index = index_of(np.concatenate([others, others[:1].repeat(50, 0)]))
    ((places, _),) = index.search(["train0"], others[:1], 3)
    assert sorted(places) == [1, 2, 3]


def test_an_id_is_passed_over_only_with_its_own_picture():
    vectors = np.random.default_rng(0).normal(size=(4, 64))
    # The first is train0 with rounding that no copy would have, and the second only shares a name.
    queries = vectors[:2] + np.array([[0.01], [0.3]]) * vectors[2:]
    (itself, _), (namesake, _) = index_of(vectors).search(["train0", "train1"], queries, 4)
    assert (sorted(itself), namesake[0]) == ([1, 2, 3], 1)


def test_too_few_vectors_and_empty_queries_give_no_phantom_votes():
    index = index_of(np.concatenate([np.eye(3), np.zeros((1, 3))]))
    found = index.search(list("abc"), np.array([[1, 2, 3], [0, 0, 0], [np.nan, 1, 1]]), 10)
    assert [places.tolist() for places, _ in found] == [[2, 1, 0], [], []]
    assert neighbour_scores(found, [[0], [0], [1]], 2).ravel() == pytest.approx([2 / 3, 1 / 3, 0, 0, 0, 0])


def approximate(settings, ids, vectors):
    def chunks():
        return ((ids[at : at + 128], vectors[at : at + 128]) for at in range(0, len(ids), 128))

    return opened(build(chunks, len(ids), settings, 1), 1, COPY)


@pytest.mark.parametrize("settings", [Indexing(kind="ivf", effort=8), Indexing(kind="hnsw")])
def test_approximate_indexes_find_nearly_all_neighbours_and_never_the_query_or_its_copy(settings):
    rng = np.random.default_rng(0)
    vectors = (
        2 * rng.normal(size=(20, 16))[rng.integers(20, size=2000)] + rng.normal(size=(2000, 16))
    ).astype("f")
    vectors[1000:1050], vectors[1999] = vectors[:50], np.nan
    ids = [f"i{row}" for row in range(2000)]
    index, units = (
        approximate(settings, ids, vectors),
        vectors / np.linalg.norm(vectors, axis=1, keepdims=True),
    )
    hits = 0
    for row, (places, _) in enumerate(index.search(ids[:50], vectors[:50], 10)):
        assert len(places) == 10
        assert not {row, row + 1000} & set(places)
        hits += len(set(np.argsort(-units[:1999] @ units[row])[2:12]) & set(places))
    assert hits >= 475


@pytest.mark.parametrize("kind", ["ivf", "hnsw"])
def test_an_approximate_index_of_three_gives_no_padding(kind):
    vectors = np.eye(3, dtype="f") + 0.1
    ((places, _),) = approximate(Indexing(kind=kind), ["a", "b", "c"], vectors).search(["a"], vectors[:1], 10)
    assert sorted(places) == [1, 2]


def test_only_a_visible_gpu_is_used_and_never_asked_for_more_than_it_can_give(monkeypatch):
    index, asked = Index(2), []
    index.add([f"i{row}" for row in range(3000)], np.ones((3000, 2), "f"))
    on_cpu = index.flat
    index.to_gpu()
    assert index.flat is on_cpu

    def search(units, count):
        asked.append(count)
        return on_cpu.search(units, count)

    monkeypatch.setattr("faiss.get_num_gpus", lambda: 1)
    monkeypatch.setattr("faiss.index_cpu_to_all_gpus", lambda index: SimpleNamespace(search=search))
    index.to_gpu()
    assert not len(index.search(["query"], np.ones((1, 2), "f"), 5)[0][0])
    assert max(asked) == 2048
