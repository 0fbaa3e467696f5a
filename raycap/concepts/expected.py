"""For each image, the set of concepts with the best expected F1."""

import numpy as np

# Gauss-Legendre points on [0, 1]. They integrate polynomials below degree 128 exactly, and a higher power
# needs more concepts in one image than any has.
_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(64)
_POINTS, _WEIGHTS = (_POINTS + 1) / 2, _WEIGHTS / 2


def best_expected_sets(probabilities: np.ndarray, most: int = 20) -> np.ndarray:
    """(images, concepts) bool, with at most `most` for each image. Concepts are taken to be independent.

    The best set is then the k likeliest, for some k. With S gold concepts in all, a chosen concept i adds
    2 p_i E[1 / (k + S) | i is gold], which is 2 p_i times the integral of t^k G(t) / (1 - p_i + p_i t) over
    [0, 1], where G is the generating function of S.
    """
    chosen = np.zeros(probabilities.shape, dtype=bool)
    most = min(most, probabilities.shape[1])
    powers = _POINTS ** np.arange(1, most + 1)[:, None] * _WEIGHTS
    for image, row in enumerate(np.clip(probabilities, 0, 1).astype(np.float64)):
        top = np.argsort(-row, kind="stable")[:most]
        factors = 1 + row[:, None] * (_POINTS - 1)
        added = np.cumsum(2 * row[top, None] / factors[top], 0) * factors.prod(0)
        # The empty set scores 1 if there is no gold concept, and otherwise 0.
        expected = [np.prod(1 - row), *(added * powers).sum(1)]
        chosen[image, top[: np.argmax(expected)]] = True
    return chosen
