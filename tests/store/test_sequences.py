"""Seeded sequences of whatever can happen to a store. A failure prints its sequence."""

import pytest

from tests.store.machine import Machine

pytestmark = pytest.mark.usefixtures("in_process")

QUICK = range(8, 14)


def user_for(seed, knn_runs, folder):
    """Even seeds predict and odd ones train. In two of three, the workers digest all but a few images."""
    model = None if seed % 2 else knn_runs[seed // 2 % 2]
    return Machine(folder, seed, model, few=2 if seed % 3 else 4096)


def wander(seed, knn_runs, folder):
    user_for(seed, knn_runs, folder).wander(4 if seed % 2 else 6)


@pytest.mark.parametrize("seed", QUICK)
def test_a_store_gives_what_a_fresh_one_does(seed, knn_runs, tmp_path):
    wander(seed, knn_runs, tmp_path)


@pytest.mark.parametrize("seed", range(1, 7))
def test_so_it_does_after_a_detour(seed, knn_runs, tmp_path):
    (user := user_for(seed, knn_runs, tmp_path)).detour()
    user.wander(1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1500))
def test_so_it_does_in_500_more_sequences(seed, knn_runs, tmp_path):
    wander(seed, knn_runs, tmp_path)
