"""How far a mean over images could be off by the luck of which images were drawn."""

import numpy as np

RESAMPLES = 2000


def bootstrap_interval(scores: np.ndarray) -> list[float] | None:
    """The 95% percentile interval of the mean, from a fixed seed. NaN marks an image that does not count."""
    counted, rng = scores[~np.isnan(scores)], np.random.default_rng(0)
    if not len(counted):
        return None
    # Scores repeat a great deal, and resampling their counts is the same as resampling the images.
    values, counts = np.unique(counted, return_counts=True)
    means = [rng.multinomial(len(counted), counts / len(counted)) @ values for _ in range(RESAMPLES)]
    return (np.quantile(means, [0.025, 0.975]) / len(counted)).tolist()
