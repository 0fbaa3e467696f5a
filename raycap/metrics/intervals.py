"""How far a score could be off by the luck of which patients were drawn.

One patient's images tend to be right or wrong together, so they say less than as many images of different
patients. Wherever `patients` is given, it has a number for each image, and equal numbers mean one patient.
"""

from collections.abc import Iterable

import numpy as np

RESAMPLES = 2000
Z = 1.959964
_NEARLY_0 = 1e-9
_MOST_DRAWN = 4096
_DRAWS_AT_ONCE = 100


def patient_numbers(patients: Iterable[str | None]) -> np.ndarray | None:
    """An image with no patient counts as one more. None if no patient has two images."""
    known: dict[str | int, int] = {}
    numbers = [known.setdefault(each or row, len(known)) for row, each in enumerate(patients)]
    return np.array(numbers) if len(known) < len(numbers) else None


def by_patient(values: np.ndarray, patients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The sum of each patient's values, and their number."""
    sizes = np.bincount(patients)
    return np.bincount(patients, values)[sizes > 0], sizes[sizes > 0]


def bootstrap_interval(scores: np.ndarray, patients: np.ndarray | None = None) -> list[float] | None:
    """The 95% percentile interval of the mean, from a fixed seed. NaN marks an image that does not count.

    With `patients`, whole patients are drawn, and the interval is stretched by `allowance_for`.
    """
    is_counted = ~np.isnan(scores)
    if not len(counted := scores[is_counted]):
        return None
    if patients is None:
        return _of_images(counted)
    sums, sizes = by_patient(counted, patients[is_counted])
    if len(sizes) < 2:
        return None
    mean = sums.sum() / sizes.sum()
    interval = mean + (_resampled(sums, sizes) - mean) * allowance_for(sizes)
    return np.clip(interval, counted.min(), counted.max()).tolist()


def allowance_for(sizes: np.ndarray) -> float:
    """How much wider than the normal one an interval must be, for two or more patients of these sizes.

    Few patients understate their own spread, as in Student's t.
    """
    from scipy.special import stdtrit

    count = max(2.0, _effective(sizes))
    return float(stdtrit(count - 1, 0.975) / Z * np.sqrt(count / (count - 1)))


def standard_error(shares: np.ndarray, patients: np.ndarray) -> float:
    """Of the mean, with the allowance. NaN for a single patient."""
    sums, sizes = by_patient(shares - shares.mean(), patients)
    return float(np.linalg.norm(sums) / len(shares) * allowance_for(sizes)) if len(sizes) > 1 else np.nan


def bounded_interval(shares: np.ndarray, patients: np.ndarray) -> list[float] | None:
    """For a figure from 0 to 1, such as an AUROC, from a number for each image whose mean it is.

    Its error is less near either end, so the interval is taken on the log-odds scale.
    """
    from scipy.special import expit, logit, stdtrit

    sums, sizes = by_patient(shares - (mean := float(shares.mean())), patients)
    if len(sizes) < 2:
        return None
    if not _NEARLY_0 < mean < 1 - _NEARLY_0:
        return _wilson(round(mean), _effective(sizes))
    # The jackknife's error: how far the figure moves as each patient is left out.
    error = np.linalg.norm(sums / (len(shares) - sizes))
    margin = error * stdtrit(max(1.0, min(_effective(sizes) - 1, _satterthwaite(sums))), 0.975)
    return list(map(float, expit(logit(mean) + np.array([-margin, margin]) / (mean * (1 - mean)))))


def wilson_interval(hits: np.ndarray, patients: np.ndarray | None = None) -> list[float] | None:
    """Of the share of true values. With `patients`, for as many independent images as would say as much."""
    if not (count := float(len(hits))):
        return None
    share = float(hits.mean())
    if patients is not None and (sizes := by_patient(hits, patients)[1]).max() > 1:
        # Where all are right or all wrong, nothing shows how alike a patient's images are: assume the worst.
        fewest, error = _effective(sizes), standard_error(hits.astype(float), patients)
        count = float(np.clip(share * (1 - share) / error**2, fewest, count)) if error > 0 else fewest
    return _wilson(share, count)


def _wilson(share: float, count: float) -> list[float]:
    middle = share + Z**2 / (2 * count)
    margin = Z * np.sqrt(share * (1 - share) / count + (Z / count / 2) ** 2)
    return list(map(float, np.clip((middle + np.array([-margin, margin])) / (1 + Z**2 / count), 0, 1)))


def _effective(sizes: np.ndarray) -> float:
    """Kish's number of patients, which is lower where a few have most of the images."""
    return float(sizes.sum() ** 2 / np.square(sizes, dtype=float).sum())


def _satterthwaite(sums: np.ndarray) -> float:
    """The degrees of freedom of their variance. They are few where a few patients move a figure most."""
    squares = np.square(sums)
    return float(2 * len(sums) * squares.mean() ** 2 / spread) if (spread := squares.var()) else np.inf


def _of_images(scores: np.ndarray) -> list[float]:
    # Scores repeat a great deal, and resampling their counts is the same as resampling the images.
    (values, counts), rng = np.unique(scores, return_counts=True), np.random.default_rng(0)
    if len(values) > _MOST_DRAWN:
        return _resampled(scores, np.ones(len(scores))).tolist()
    draws = (
        rng.multinomial(len(scores), counts / len(scores), _DRAWS_AT_ONCE)
        for _ in range(RESAMPLES // _DRAWS_AT_ONCE)
    )
    means = [np.vecdot(drawn, values) for drawn in draws]
    return (np.quantile(means, [0.025, 0.975]) / len(scores)).tolist()


def _resampled(sums: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The percentiles of the mean. They do not depend on the order in which the patients are given."""
    order, rng = np.lexsort((sums.round(9), sizes)), np.random.default_rng(0)
    sums, sizes = sums[order], sizes[order]
    if len(sums) > _MOST_DRAWN:
        # Random bundles of patients give the mean the same spread and skew, at a cost that is bounded.
        bundles = rng.permutation(len(sums)) % _MOST_DRAWN
        sums, sizes = np.bincount(bundles, sums), np.bincount(bundles, sizes)
    draws = (
        rng.integers(len(sums), size=(_DRAWS_AT_ONCE, len(sums))) for _ in range(RESAMPLES // _DRAWS_AT_ONCE)
    )
    means = [sums[drawn].sum(1) / sizes[drawn].sum(1) for drawn in draws]
    return np.asarray(np.quantile(means, [0.025, 0.975]))
