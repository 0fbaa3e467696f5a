"""A Gaussian of the training images' textures, and the Mahalanobis distance past which one is flagged."""

from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from raycap.novelty.textures import WIDTH, pictures_in

_RIDGE = 0.01
"""The variance that is added in every direction. Past the first few, the training images' own is far less."""
_DIRECTIONS = 24
_LEAST_LIMIT = 1.0
"""However alike the training images are, a difference within the ridge is not flagged."""


@dataclass(frozen=True)
class Familiar:
    centre: np.ndarray
    directions: np.ndarray
    """Those in which the training images vary, each scaled by how much of a difference it excuses."""
    limit: float
    false_flags: float

    @classmethod
    def learnt(cls, train: Sequence[np.ndarray], valid: Sequence[np.ndarray], false_flags: float) -> Self:
        """Each row has the textures of one image, or of one study."""
        pictures = np.concatenate(list(map(pictures_in, train))).astype(np.float64)
        variances, axes = np.linalg.eigh(np.cov(pictures.T, bias=True))
        variances = variances[-_DIRECTIONS:].clip(min=0)
        directions = (axes[:, -_DIRECTIONS:] * np.sqrt(variances / (variances + _RIDGE))).T
        unlimited = cls(_as_stored(pictures.mean(axis=0)), _as_stored(directions), np.inf, false_flags)
        return replace(unlimited, limit=limit_of(np.array(list(map(unlimited.distance, valid))), false_flags))

    def distance(self, row: np.ndarray) -> float:
        """A study's is that of its strangest picture."""
        away = pictures_in(row) - self.centre
        excused = away @ self.directions.T
        return float(max(0, (np.vecdot(away, away) - np.vecdot(excused, excused)).max()) / _RIDGE) ** 0.5

    def flags(self, row: np.ndarray) -> bool:
        return self.distance(row) > self.limit

    def as_record(self) -> dict[str, Any]:
        numbers = np.vstack([self.centre, self.directions]).astype("<f2").tobytes()
        return {"false_flags": self.false_flags, "limit": self.limit, "gaussian": b64encode(numbers).decode()}

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        numbers = np.frombuffer(b64decode(record["gaussian"]), "<f2").reshape(_DIRECTIONS + 1, WIDTH)
        rows = _as_stored(numbers)
        return cls(rows[0], rows[1:], float(record["limit"]), float(record["false_flags"]))


def limit_of(distances: np.ndarray, false_flags: float) -> float:
    """A new image like these lies past the k-th farthest of n with a chance of k / (n + 1).

    Where even the farthest gives too high a chance, an exponential tail is fitted to the farther half.
    """
    ordered = np.sort(distances)[::-1]
    if (allowed := false_flags * (len(ordered) + 1)) >= 1:
        return max(float(ordered[int(allowed) - 1]), _LEAST_LIMIT)
    half = len(ordered) // 2
    return max(float(ordered[0] - (ordered[:half] - ordered[half]).mean() * np.log(allowed)), _LEAST_LIMIT)


def _as_stored(numbers: np.ndarray) -> np.ndarray:
    """So a run flags the same images as whatever loads its record."""
    return numbers.astype(np.float16).astype(np.float64, order="C")
