"""The sequence tagger's losses: cross-entropy, focal, smoothed, and masked for short sequences."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from raycap.concepts.settings import Augment, SequenceLoss
from raycap.concepts.taggers.augment import augmented
from raycap.concepts.taggers.cnn import freeze_unused
from raycap.concepts.taggers.sequence import END, PAD, SPECIAL, START, PretrainedEncoder, SequenceTagger
from raycap.corpus.columnar.unknown import unknown_in
from raycap.training.objective import Objective


class SequenceObjective(Objective):
    """A target is a list of concept indices, in the order of the corpus's table. Padding never counts."""

    fp32_weights = True

    def __init__(
        self, model: SequenceTagger, loss: SequenceLoss, augment: Augment, backbone_rate: float = 1.0
    ) -> None:
        super().__init__(model)
        if isinstance(encoder := model.encoder, PretrainedEncoder):
            freeze_unused(encoder.backbone, encoder.normalise)
        self.backbone_rate = backbone_rate
        self.loss, self.augment, self.longest = loss, augment, model.positions.num_embeddings

    def tokens(self, target: Sequence[int]) -> list[int]:
        """A short sequence is padded before its end, so it does not teach the model to stop early."""
        gap = [PAD] * (self.loss.mask_below - len(target))
        return [*(concept + SPECIAL for concept in target), *gap, END][: self.longest]

    def weight(self, target: Sequence[int]) -> int:
        return sum(token != PAD for token in self.tokens(target))

    def rate_scale(self, name: str) -> float:
        return self.backbone_rate if name.startswith("encoder.backbone.") else 1.0

    def collate(self, inputs: np.ndarray, targets: Sequence[Sequence[int]]) -> dict[str, Tensor]:
        labels = pad_sequence([torch.tensor(self.tokens(target)) for target in targets], True, PAD)
        batch = {"pixels": torch.tensor(inputs), "labels": labels}
        if any(map(unknown_in, targets)):
            unknown = [torch.tensor([*unknown_in(target)], dtype=torch.long) + SPECIAL for target in targets]
            batch["unknown"] = pad_sequence(unknown, True, -1)
        return batch

    def forward(self, pixels: Tensor, labels: Tensor, unknown: Tensor | None = None) -> Tensor:
        """`unknown` lists each image's tokens that are left out of the softmax, and so never pushed down."""
        pixels = augmented(pixels, self.augment) if self.training else pixels
        real = labels != PAD
        logits = self.model(pixels, functional.pad(labels[:, :-1], (1, 0), value=START))[real].float()
        if unknown is None:
            losses = functional.cross_entropy(
                logits, labels[real], reduction="none", label_smoothing=self.loss.smoothing
            )
        else:
            tokens = torch.arange(logits.shape[1], device=logits.device)
            known = (unknown[..., None] != tokens).all(1)[real.nonzero()[:, 0]]
            logits, even = logits.masked_fill(~known, -1e9), known / known.sum(1, keepdim=True)
            wanted = torch.lerp((labels[real, None] == tokens).float(), even, self.loss.smoothing)
            losses = functional.cross_entropy(logits, wanted, reduction="none")
        if self.loss.focal:
            likelihood = logits.softmax(-1).gather(1, labels[real, None])[:, 0]
            losses = losses * (1 - likelihood).clamp(min=1e-12) ** self.loss.focal
        return losses.sum()
