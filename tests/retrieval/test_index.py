import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.neighbors import KNeighborsRegressor

from raycap.concepts.knn import neighbour_scores
from raycap.retrieval.index import Index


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
    ((places, _),) = index.search(["train1"], others[:1], 3)
    assert sorted(places) == [2, 3]


def test_too_few_vectors_and_empty_queries_give_no_phantom_votes():
    index = index_of(np.concatenate([np.eye(3), np.zeros((1, 3))]))
    found = index.search(list("abc"), np.array([[1, 2, 3], [0, 0, 0], [np.nan, 1, 1]]), 10)
    assert [places.tolist() for places, _ in found] == [[2, 1, 0], [], []]
    assert neighbour_scores(found, [[0], [0], [1]], 2).ravel() == pytest.approx([2 / 3, 1 / 3, 0, 0, 0, 0])
