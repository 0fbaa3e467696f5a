"""AUEB's two ways to specialise a tagger for one modality."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from raycap.concepts.taggers.cnn import CnnTagger, TaggerObjective
from raycap.concepts.taggers.multilabel import Targets, start_from_frequencies


def grow_head(model: CnnTagger, known: Sequence[str], vocabulary: Sequence[str], targets: Targets) -> None:
    """Give the head a row for each concept of `vocabulary`. Those that were `known` keep their weights."""
    old, model.head = model.head, nn.Linear(model.head.in_features, len(vocabulary))
    start_from_frequencies(model.head, targets)
    column = {cui: index for index, cui in enumerate(vocabulary)}
    rows = [column[cui] for cui in known]
    with torch.no_grad():
        model.head.weight[rows], model.head.bias[rows] = old.weight, old.bias


class AlternatingObjective(TaggerObjective):
    """An epoch takes the other images and then the modality's, in some turns. Each set counts its own labels,
    and those that at least `counted_from` images have."""

    def __init__(
        self,
        model: CnnTagger,
        modality: int,
        targets: Targets,
        turns: int = 1,
        counted_from: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(model, **options)
        self.modality, self.turns = modality, turns
        counts = np.zeros((2, model.head.out_features))
        for target in targets:
            counts[int(modality in target), list(target)] += 1
        self.occurring = ((counts > 0) | (counts.sum(0) >= (counted_from or np.inf))).astype(np.float32)

    def arrange(self, order: list[int], targets: Targets) -> list[int]:
        sets = [[row for row in order if (self.modality in targets[row]) == own] for own in (False, True)]
        return [row for turn in range(self.turns) for rows in sets for row in rows[turn :: self.turns]]

    def collate(self, inputs: np.ndarray, targets: Targets) -> dict[str, Tensor]:
        counted = self.occurring[[int(self.modality in target) for target in targets]]
        return super().collate(inputs, targets) | {"counted": torch.tensor(counted)}
