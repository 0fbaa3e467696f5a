import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse import csr_array
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge as ExactRidge
from sklearn.linear_model import Ridge as LinearRidge
from sklearn.preprocessing import normalize

from raycap.retrieval.kernel_ridge import KernelRidge, fit_ridge
from raycap.retrieval.settings import Ridge


def fitted(embeddings, targets, **options):
    def chunks():
        return (
            (embeddings[at : at + 7], csr_array(targets[at : at + 7])) for at in range(0, len(targets), 7)
        )

    return KernelRidge.opened(fit_ridge(chunks, len(targets), Ridge(**options)).stored())


@settings(max_examples=20)
@given(st.integers(0, 999), st.sampled_from([4, 14, 40, 100]), st.floats(0.5, 8), st.floats(0.1, 5))
def test_it_equals_scikit_learns_with_all_landmarks_or_some(seed, landmarks, sharpness, penalty):
    rng = np.random.default_rng(seed)
    embeddings, targets = rng.normal(3, 1, (50, 12)).astype(np.float32), 1.0 * (rng.random((40, 5)) < 0.3)
    units = normalize(embeddings - embeddings[:40].mean(0)).astype(np.float64)
    marked = units[: 40 : max(1, 39 // (landmarks - 1))]
    # On vectors of length 1, the kernel is a Gaussian one.
    features = Nystroem(gamma=sharpness / 2, n_components=len(marked)).fit(marked).transform(units)
    oracle = LinearRidge(penalty, fit_intercept=False).fit(features[:40], targets - targets.mean(0))
    ours = fitted(embeddings[:40], targets, landmarks=landmarks, sharpness=sharpness, penalty=penalty)
    assert ours(embeddings[40:]) == pytest.approx(oracle.predict(features[40:]) + targets.mean(0), abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_target_is_learnt_only_from_the_images_for_which_it_is_known(seed):
    rng = np.random.default_rng(seed)
    embeddings, targets = rng.normal(3, 1, (50, 12)).astype(np.float32), 1.0 * (rng.random((40, 3)) < 0.3)
    targets[rng.random(targets.shape) < [0, 0.2, 0.6]] = np.nan
    units, ours = normalize(embeddings - embeddings[:40].mean(0)), fitted(embeddings[:40], targets)
    for column, own in enumerate(targets.T):
        known, usual = ~np.isnan(own), np.nanmean(own)
        oracle = ExactRidge(1, kernel="rbf", gamma=1).fit(units[:40][known], own[known] - usual)
        assert ours(embeddings[40:])[:, column] == pytest.approx(oracle.predict(units[40:]) + usual, abs=1e-3)


def test_copies_and_an_overflowed_embedding_spoil_nothing():
    embeddings, targets = np.repeat(np.eye(3, dtype=np.float32), 10, 0), np.repeat(np.eye(3), 10, 0)
    embeddings[0] = np.nan, np.inf, 0
    assert fitted(embeddings, targets)(np.eye(3, dtype=np.float32)) == pytest.approx(np.eye(3), abs=0.15)
