"""Trains InstructBLIP to caption an image and, from the Q-Former's queries, to tell which terms it has."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from raycap.captions.captioner import Captioner
from raycap.captions.objective import PromptedObjective
from raycap.corpus.columnar.unknown import unknown_in

# A query must then turn most of its length toward its terms, which the language model cannot miss.
_LOGITS_FOR_A_COSINE = 10.0


class Term(NamedTuple):
    """A word of the captions, or a concept."""

    text: str
    share: float
    """Of the training images, above 0 and below 1."""
    weight: float


class Termed(NamedTuple):
    tokens: list[int]
    prompt: str
    terms: list[int]


class JointObjective(PromptedObjective):
    """The terms are dealt out among the queries, so that no two learn the same. A term's logit comes from the
    cosine between its query and the language model's own embedding of it. So the loss needs no weights of
    its own, and a query comes to look like the words that it stands for."""

    directions: Tensor
    """(terms, width)."""
    base_logits: Tensor
    term_weights: Tensor

    def __init__(
        self, model: Captioner, terms: Sequence[Term], caption_weight: float, qformer_rate: float = 1.0
    ) -> None:
        super().__init__(model, qformer_rate)
        self.caption_weight = caption_weight
        table = model.language_model.get_input_embeddings().weight.detach()
        rows = model.text.tokens([term.text for term in terms])
        vectors = torch.stack([table[row].float().sum(0) / max(len(row), 1) for row in rows])
        centre = vectors.mean(0) if len(terms) > 1 else 0
        self.register_buffer("directions", functional.normalize(vectors - centre), persistent=False)
        self.register_buffer("base_logits", torch.tensor([term.share for term in terms]).logit(), False)
        self.register_buffer("term_weights", torch.tensor([term.weight for term in terms]), False)
        self.projection_rate = max(1.0, float(vectors.std()))

    def rate_scale(self, name: str) -> float:
        """Adam moves every weight equally far, so those that must be as large as T5's embeddings would stay
        as they were drawn. This is the same as weights of unit scale under a fixed multiplier."""
        return self.projection_rate if name.startswith("language_projection.") else super().rate_scale(name)

    def collate(self, inputs: np.ndarray, targets: Sequence[Any]) -> dict[str, Any]:
        present = torch.zeros(len(targets), len(self.directions))
        for row, target in enumerate(targets):
            present[row, target.terms] = 1
            present[row, list(unknown_in(target.terms))] = -1
        return super().collate(inputs, targets) | {"present": present}

    def term_logits(self, queries: Tensor) -> Tensor:
        cosines = functional.normalize(queries.float(), dim=-1) @ self.directions.float().T
        terms = torch.arange(len(self.directions), device=queries.device)
        return self.base_logits + _LOGITS_FOR_A_COSINE * cosines[:, terms % queries.shape[1], terms]

    def forward(  # type: ignore[override]
        self, present: Tensor, labels: Tensor, places: Tensor | None = None, **inputs: Tensor
    ) -> Tensor:
        queries: list[Tensor] = []
        with self.model.language_projection.register_forward_hook(lambda *call: queries.append(call[-1])):
            if self.caption_weight:
                captions = self.caption_weight * self.model(labels=labels, places=places, **inputs).sum()
            else:
                self.model.prefix(**inputs)
                captions = 0
        logits = self.term_logits(queries[0])
        return captions + functional.binary_cross_entropy_with_logits(
            logits, present.clamp(min=0), self.term_weights.float() * (present >= 0), reduction="sum"
        )
