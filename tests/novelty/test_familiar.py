"""The distance from the training images, and the limit on it."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import mahalanobis

from raycap.novelty.familiar import Familiar, limit_of
from raycap.novelty.textures import WIDTH, pictures_in, textures_of


@pytest.mark.parametrize("seed", range(3))
def test_the_distance_is_scipys_and_a_record_keeps_it(seed):
    rng = np.random.default_rng(seed)
    rows = rng.normal(size=(300, 1, 12)) @ rng.normal(0, 0.02, (12, WIDTH)) + 0.1
    familiar = Familiar.learnt(rows[:200], rows[200:], 0.05)
    again = Familiar.from_record(familiar.as_record())
    inverse = np.linalg.inv(np.cov(rows[:200, 0].T, bias=True) + 0.01 * np.eye(WIDTH))
    for row in rows[:5] + rng.normal(0, 0.03, (5, 1, WIDTH)):
        expected = mahalanobis(row[0], rows[:200, 0].mean(axis=0), inverse)
        assert again.distance(row) == pytest.approx(expected, rel=1e-2)
    assert sum(map(again.flags, rows[200:])) == 4


@pytest.mark.parametrize(("valid", "rate"), [(24, 0.01), (99, 0.01), (399, 0.01), (99, 0.1)])
def test_new_images_are_flagged_at_the_rate_that_was_asked_for(valid, rate):
    """With too few valid images for that rate, the limit is extrapolated, and the rate is only near it."""
    distances = 5 + np.random.default_rng(0).exponential(size=(2000, valid))
    assert np.mean([np.exp(5 - limit_of(each, rate)) for each in distances]) == pytest.approx(
        rate, rel=0.1 if valid >= 99 else 0.4
    )


@pytest.mark.parametrize("size", [16, 37, 224, 451])
def test_a_tensor_gives_what_an_array_gives(size):
    rng = np.random.default_rng(size)
    pixels = (rng.random((3, size, size, 3)) * np.array([4, 40, 255])[:, None, None, None]).astype(np.uint8)
    assert textures_of(torch.from_numpy(pixels)).numpy() == pytest.approx(textures_of(pixels), abs=2e-3)


def test_a_study_has_its_pictures_and_not_its_padding():
    studies = np.zeros((2, 4, 32, 32, 3), np.uint8)
    studies[0, :2] = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3))
    two, black = map(pictures_in, textures_of(studies))
    assert (two == textures_of(studies[0, :2])[:, 0]).all() and len(black) == 1
