"""Votes, blends and expected F1, against the papers' formulas written out with sets."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raycap.concepts.expected import best_expected_sets
from raycap.concepts.per_label import per_label_thresholds
from raycap.concepts.shrinkage import shrunk_thresholds
from raycap.concepts.thresholds import best_threshold, mean_f1
from raycap.concepts.votes import blend, vote

SEEDS = st.integers(0, 2**32)


def by_the_paper(sets, rule, level):
    votes = {concept: sum(concept in each for each in sets) for concept in set().union(*sets)}
    core = {concept for concept, count in votes.items() if count == len(sets)}
    border = {concept for concept, count in votes.items() if level <= count < len(sets)}
    rules = {"union": set(votes), "intersection": core, "at_least": core | border}
    return rules.get(rule, core or border)


@settings(max_examples=300)
@given(
    SEEDS, st.integers(1, 6), st.sampled_from(["union", "intersection", "at_least", "partial_intersection"])
)
def test_every_rule_with_whole_weights(seed, count, rule):
    rng = np.random.default_rng(seed)
    members = rng.random((count, 7, 5)) < rng.random()
    weights = [1, *rng.integers(0, 3, count - 1).tolist()]
    level = int(rng.integers(1, sum(weights) + 1))
    images = np.indices((7, 5))[0]
    elected = vote(list(members), weights, rule, level, images)
    for image in range(7):
        # A weight of 2 is the same member twice, and 0 is its absence.
        sets = [set(np.flatnonzero(member[image])) for member in np.repeat(members, weights, 0)]
        assert set(np.flatnonzero(elected[image])) == by_the_paper(sets, rule, level)

    cells = members.any(0)
    assert np.array_equal(
        vote([member[cells] for member in members], weights, rule, level, images[cells]), elected[cells]
    )


def test_fractional_weights_reach_their_sum():
    yes = np.ones(1, bool)
    assert vote([yes, yes, ~yes], [0.1, 0.7, 1], "at_least", 0.8, np.zeros(1, int)).all()


@given(SEEDS)
def test_a_blend_is_the_weighted_mean(seed):
    rng = np.random.default_rng(seed)
    scores, weights = rng.random((3, 4, 5), np.float32), [0, 1, rng.random() * 3]
    np.testing.assert_allclose(blend(list(scores), weights), np.average(scores, 0, weights), rtol=1e-5)


@given(st.lists(st.sampled_from([0, 1e-3, 0.5, 1]) | st.floats(0, 1), min_size=1, max_size=6))
def test_no_set_has_a_better_expected_f1(probabilities):
    chances = np.array(probabilities)
    sets = np.array(list(product([False, True], repeat=len(chances))))
    likelihoods = np.where(sets, chances, 1 - chances).prod(1)

    def expected(chosen):
        sizes = sets.sum(1) + chosen.sum()
        return likelihoods @ np.where(sizes, 2 * (sets & chosen).sum(1) / np.maximum(sizes, 1), 1)

    assert expected(best_expected_sets(chances[None])[0]) == pytest.approx(max(map(expected, sets)), abs=1e-9)


def long_tailed(seed, images, distorted):
    """Calibrated scores, apart from the commonest concept's if it is `distorted`."""
    rng = np.random.default_rng(seed)
    scores = 1 / (1 + np.exp(-rng.normal(-np.log(np.arange(1, 81)) * 1.3, 1.8, (images, 80))))
    gold = rng.random(scores.shape) < scores
    scores[:, 0] *= 0.1 if distorted else 1
    return scores, gold


def test_shrinking_keeps_per_label_thresholds_from_overfitting():
    tuning, (scores, gold) = long_tailed(0, 200, False), long_tailed(1, 4000, False)
    common, own = (
        mean_f1(scores >= best_threshold(*tuning), gold),
        mean_f1(scores >= per_label_thresholds(*tuning), gold),
    )
    assert own < common - 0.005
    assert mean_f1(scores >= shrunk_thresholds(*tuning).thresholds, gold) > common - 0.003


def test_shrinking_still_moves_a_threshold_that_should_move():
    tuning, (scores, gold) = long_tailed(0, 600, True), long_tailed(1, 4000, True)
    common = mean_f1(scores >= best_threshold(*tuning), gold)
    assert mean_f1(scores >= shrunk_thresholds(*tuning).thresholds, gold) > common + 0.02
