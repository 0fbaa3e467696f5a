"""A prediction's mean F1 against many gold sets, of words or of concepts, without scoring each pair."""

from collections.abc import Collection, Hashable, Sequence
from functools import lru_cache
from typing import Generic, TypeVar

import numpy as np

Item = TypeVar("Item", bound=Hashable)

_REMEMBERED_SIZES = 128


class GoldSets(Generic[Item]):
    """F1 is 2 * hits / (predicted + gold). So once a prediction's size is fixed, its items' worths add up."""

    def __init__(self, sets: Sequence[Collection[Item]]) -> None:
        self.items = sorted({item for each in sets for item in each}, key=str)
        self.column = {item: index for index, item in enumerate(self.items)}
        self.sizes = np.array([len(each) for each in sets], int)
        self._columns = np.array([self.column[item] for each in sets for item in each], int)
        self.worths = lru_cache(_REMEMBERED_SIZES)(self._worths)

    def _worths(self, size: int) -> np.ndarray:
        """What each item adds to the mean F1 of a prediction of this size."""
        shares = 2 / np.maximum(size + self.sizes, 1) / len(self.sizes)
        return np.bincount(self._columns, shares.repeat(self.sizes), len(self.items))

    def mean_f1(self, predicted: Collection[Item]) -> float:
        columns = sorted(self.column[item] for item in predicted if item in self.column)
        return float(self.worths(len(predicted))[columns].sum())

    def best(self, most: int) -> list[Item]:
        """The prediction with the highest mean F1 of all that have 1 to `most` items, commonest first."""
        sizes = range(1, min(most, len(self.items)) + 1)
        size = max(sizes, key=lambda size: np.sort(self.worths(size))[-size:].sum(), default=0)
        return [self.items[column] for column in np.argsort(-self.worths(size), kind="stable")[:size]]
