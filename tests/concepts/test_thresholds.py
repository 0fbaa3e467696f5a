"""Thresholds, against brute force."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import raycap
from raycap.concepts.thresholds import mean_f1
from raycap.errors import InputError


def plain_f1(chosen, gold, sizes):
    scores = []
    for predicted, true, size in zip(chosen, gold, sizes, strict=True):
        total = predicted.sum() + size
        scores.append(2 * (predicted & true).sum() / total if total else 1)
    return np.mean(scores)


@st.composite
def problems(draw):
    """Coarse levels make many ties. Some gold concepts have no column, and some images have none at all."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    shape = (draw(st.integers(1, 14)), draw(st.integers(1, 6)))
    gold = rng.random(shape) < draw(st.sampled_from([0, 0.15, 0.5, 1]))
    levels = draw(st.sampled_from([2, 5, 1000]))
    scores = np.round((rng.random(shape) + draw(st.sampled_from([0, 0.6])) * gold) / 1.6 * levels) / levels
    scores = (scores * 8 - 5 if draw(st.booleans()) else scores).astype(draw(st.sampled_from(["f4", "f8"])))
    return scores, gold, gold.sum(1) + (rng.random(shape[0]) < draw(st.sampled_from([0, 0.3])))


@settings(max_examples=400)
@given(problems())
def test_no_global_threshold_is_better(problem):
    scores, gold, sizes = problem
    best = max(plain_f1(scores >= cut, gold, sizes) for cut in [*np.unique(scores), np.inf])
    assert plain_f1(scores >= raycap.concepts.best_threshold(*problem), gold, sizes) == pytest.approx(best)


@settings(max_examples=200)
@given(problems(), st.sampled_from([None, 0.4]))
def test_no_single_label_can_improve_in_either_direction(problem, start):
    scores, gold, sizes = problem
    thresholds = raycap.concepts.per_label_thresholds(*problem, start=start)
    reached = plain_f1(scores >= thresholds, gold, sizes)
    assert (
        reached >= plain_f1(scores >= (start or raycap.concepts.best_threshold(*problem)), gold, sizes) - 1e-9
    )
    for label, column in enumerate(scores.T):
        for cut in [*np.unique(column), np.inf]:
            other = thresholds.copy()
            other[label] = cut
            assert plain_f1(scores >= other, gold, sizes) <= reached + 1e-9


@pytest.mark.parametrize("seed", range(3))
def test_a_best_cut_far_down_a_long_column_is_found(seed):
    rng = np.random.default_rng(seed)
    scores, gold = rng.random((400, 4)).round(2), rng.random((400, 4)) < [0.01, 0.02, 0.05, 0.3]
    sizes = gold.sum(1) + 1
    thresholds = raycap.concepts.per_label_thresholds(scores, gold, sizes, start=0.99)
    reached = mean_f1(scores >= thresholds, gold, sizes)
    for label, cut in product(range(4), np.linspace(0, 1.01, 102)):
        assert (
            mean_f1(scores >= np.where(np.arange(4) == label, cut, thresholds), gold, sizes) <= reached + 1e-9
        )
    assert reached == pytest.approx(plain_f1(scores >= thresholds, gold, sizes))


def test_neighbouring_floats_are_parted():
    low = np.float32(0.5)
    scores, gold = np.array([[np.nextafter(low, np.float32(1)), low]]), np.array([[True, False]])
    assert np.array_equal(scores >= raycap.concepts.best_threshold(scores, gold), gold)


@pytest.mark.parametrize(
    ("scores", "gold", "message"),
    [
        ([[0.1, 0.2]], [[True]], "images by concepts"),
        ([[np.nan]], [[True]], "NaN"),
        ([[0.1]], [[0.5]], "true and false"),
    ],
)
def test_bad_matrices_are_refused(scores, gold, message):
    with pytest.raises(InputError, match=message):
        raycap.concepts.best_threshold(np.array(scores), np.array(gold))
