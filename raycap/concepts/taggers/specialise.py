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
    """An epoch takes the other images, then the modality's. Each set counts only its own labels."""

    def __init__(self, model: CnnTagger, modality: int, targets: Targets, **options: Any) -> None:
        super().__init__(model, **options)
        self.modality = modality
        self.occurring = np.zeros((2, model.head.out_features), np.float32)
        for target in targets:
            self.occurring[int(modality in target), list(target)] = 1

    def arrange(self, order: list[int], targets: Targets) -> list[int]:
        return sorted(order, key=lambda row: self.modality in targets[row])

    def collate(self, inputs: np.ndarray, targets: Targets) -> dict[str, Tensor]:
        counted = self.occurring[[int(self.modality in target) for target in targets]]
        return super().collate(inputs, targets) | {"counted": torch.tensor(counted)}
