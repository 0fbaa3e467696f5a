import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from raycap.metrics.concept_f1 import f1, f1_masked, f1_secondary
from raycap.metrics.intervals import bootstrap_interval
from raycap.metrics.rouge import preprocess, rouge1


@given(st.lists(st.tuples(st.sets(st.integers(0, 5)), st.sets(st.integers(0, 5))), min_size=1, max_size=8))
def test_f1_is_scikit_learns(pairs):
    predicted, gold = (
        [[label in each for label in range(6)] for each in side] for side in zip(*pairs, strict=True)
    )
    expected = f1_score(gold, predicted, average="samples", zero_division=1)
    assert f1(*zip(*pairs, strict=True)).mean() == pytest.approx(expected)


def test_secondary_f1_ignores_other_concepts_and_skips_images_without_any():
    scores = f1_secondary([["C0040405", "C1"], ["C0040405"]], [["C0040405", "C0000726"], ["C1"]])
    np.testing.assert_allclose(scores, [2 / 3, np.nan])


def test_preprocessing():
    assert preprocess("T2-weighted 3.5") == "tnumberweighted numbernumber"


def test_rouge_of_empty_captions():
    assert rouge1(["", "", "...", "A 5 cm mass"], ["", "mass", "mass", "mass, 12 cm"]) == pytest.approx(
        [1, 0, 0, 6 / 7]
    )


def test_masked_f1_forgives_extra_concepts_only_against_a_short_gold_list():
    predicted, gold = ["abc", "bac", "abcdefg"], ["a", "a", "abcde"]
    assert f1_masked(predicted, gold) == pytest.approx([1, 0.5, 10 / 12])


def test_the_interval_is_the_normal_one_for_many_images():
    scores = np.append(np.random.default_rng(0).integers(0, 5, 2000) / 4, np.nan)
    margin = 1.96 * np.nanstd(scores) / 2000**0.5
    assert bootstrap_interval(scores) == pytest.approx(
        np.nanmean(scores) + np.array([-margin, margin]), abs=margin / 10
    )
