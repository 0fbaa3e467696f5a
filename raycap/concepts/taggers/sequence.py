"""DS4DH's tagger: a small CNN, and a small transformer decoder that writes the CUIs as a sequence."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from raycap.concepts.settings import SequenceShape
from raycap.concepts.taggers.cnn import normalise_for
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import sent
from raycap.models.pixels import feature_map
from raycap.models.views import pooled

PAD, START, END = 0, 1, 2
SPECIAL = 4
"""Concept i is token i + SPECIAL. The fourth special token is DS4DH's unknown concept, never written."""

_STAGES = ((8, 2), (16, 2), (16, 2), (16, 4))
_GRID = 16
_MEMORY_TOKENS = 4


class _Stage(nn.Module):
    def __init__(self, given: int, channels: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            nn.Conv2d(given, channels, stride + 1, stride, stride // 2, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(),
            nn.Conv2d(channels, channels, 3, 1, 1, bias=False),
            nn.BatchNorm2d(channels),
        )
        # Pooled first: oneDNN crashes in the backward pass of a strided 1x1 convolution on so few channels.
        self.shortcut = nn.Sequential(nn.AvgPool2d(stride, ceil_mode=True), nn.Conv2d(given, channels, 1))
        self.side = nn.Conv2d(channels, _STAGES[-1][0], 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        features = functional.relu(self.main(features) + self.shortcut(features))
        return features, self.side(functional.adaptive_avg_pool2d(features, _GRID))


class _ImageEncoder(nn.Module):
    """Four residual stages with side branches, squeezed to four tokens of 16 numbers."""

    mixer: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        givens = (5, *(channels for channels, _ in _STAGES[:-1]))
        self.stages = nn.ModuleList(
            _Stage(given, *stage) for given, stage in zip(givens, _STAGES, strict=True)
        )
        self.squeeze = nn.Conv2d(_STAGES[-1][0], _MEMORY_TOKENS, 1)
        # Random and never trained. As a buffer it is still stored with the weights.
        self.register_buffer("mixer", nn.Conv2d(_MEMORY_TOKENS, _MEMORY_TOKENS, _GRID).weight.detach())
        self.widen = nn.Identity() if width == 16 else nn.Linear(16, width)

    def forward(self, pixels: Tensor) -> Tensor:
        return pooled(self._tokens, pixels, "max")

    def _tokens(self, pixels: Tensor) -> Tensor:
        count, height, width, _ = pixels.shape
        axes = (torch.linspace(-1, 1, steps, device=pixels.device) for steps in (height, width))
        places = torch.stack(torch.meshgrid(*axes, indexing="ij"), -1).expand(count, -1, -1, -1)
        features = torch.cat([pixels / 255, places], -1).permute(0, 3, 1, 2).to(self.mixer.dtype)
        sides = []
        for stage in self.stages:
            features, side = stage(features)
            sides.append(side)
        mixed = functional.conv2d(self.squeeze(torch.stack(sides).sum(0)), self.mixer, stride=4, padding=6)
        return self.widen(mixed.flatten(2))


class PretrainedEncoder(nn.Module):
    """A backbone's mean features, spread over as many tokens as the paper's encoder gives."""

    def __init__(self, backbone: Any, width: int) -> None:
        super().__init__()
        self.normalise, self.backbone = normalise_for(backbone), backbone
        self.narrow = nn.Sequential(
            nn.LayerNorm(backbone.num_features), nn.Linear(backbone.num_features, _MEMORY_TOKENS * width)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        features = feature_map(self.backbone, self.normalise(pixels)).mean(1)
        return self.narrow(features).unflatten(1, (_MEMORY_TOKENS, -1))


class SequenceTagger(nn.Module):
    def __init__(self, concepts: int, shape: SequenceShape, backbone: Any = None) -> None:
        super().__init__()
        self.encoder = (
            _ImageEncoder(shape.width) if backbone is None else PretrainedEncoder(backbone, shape.width)
        )
        self.tokens = nn.Embedding(concepts + SPECIAL, shape.width)
        self.positions = nn.Embedding(shape.positions, shape.width)
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(
                shape.width, shape.heads, shape.feed_forward, shape.dropout, batch_first=True
            )
            for _ in range(shape.layers)
        )
        self.head = nn.Linear(shape.width, concepts + SPECIAL)

    def states(self, memory: Tensor, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        hidden = self.tokens(tokens) + self.positions(torch.arange(length, device=tokens.device))
        future = torch.ones(length, length, dtype=torch.bool, device=tokens.device).triu(1)
        for layer in self.layers:
            hidden = layer(hidden, memory, future, tgt_is_causal=True)
        return hidden

    def forward(self, pixels: Tensor, tokens: Tensor) -> Tensor:
        """The logits of the token after each of `tokens`."""
        return self.head(self.states(self.encoder(pixels), tokens))

    def start_from_vectors(self, vectors: Mapping[int, np.ndarray], seed: int) -> None:
        """Replace these concepts' embeddings with pretrained vectors, projected at random and made unit."""
        stacked = np.stack(list(vectors.values()))
        projection = np.random.default_rng(seed).standard_normal(
            (stacked.shape[1], self.tokens.embedding_dim)
        )
        with torch.no_grad():
            rows = [concept + SPECIAL for concept in vectors]
            self.tokens.weight[rows] = functional.normalize(torch.tensor(stacked @ projection).float())


class _Stepper:
    """The decoder is so small that it reads each prefix again, and keeps no cache."""

    start, end = START, END

    def __init__(self, model: SequenceTagger, memory: Tensor) -> None:
        self.model, self.memory, self.device = model, memory, memory.device

    def begin(self, beams: int, steps: int) -> int:
        self.written = torch.zeros((len(self.memory), beams, 0), dtype=torch.long, device=self.device)
        return len(self.memory)

    def step(self, tokens: Tensor) -> Tensor:
        self.written = torch.cat([self.written, tokens[..., None]], -1)
        states = self.model.states(
            self.memory.repeat_interleave(tokens.shape[1], 0), self.written.flatten(0, 1)
        )
        logits = self.model.head(states[:, -1]).unflatten(0, tokens.shape)
        logits[..., [token for token in range(SPECIAL) if token != END]] = -torch.inf
        return logits

    def follow(self, parents: Tensor) -> None:
        self.written = self.written.take_along_dim(parents[..., None], 1)

    def keep(self, rows: np.ndarray) -> None:
        kept = sent(rows, self.device)
        self.written, self.memory = self.written[kept], self.memory[kept]


@torch.no_grad()
def write_concepts(model: SequenceTagger, pixels: Tensor, beams: int, fewest: int = 0) -> list[Sequence[int]]:
    """Each image's likeliest sequence of distinct concepts, with no length normalisation."""
    longest, concepts = model.positions.num_embeddings, model.head.out_features - SPECIAL
    settings = Decoding(
        beams=beams,
        min_tokens=min(fewest, concepts, longest),
        max_tokens=longest,
        length_penalty=0,
        no_repeat_ngram=1,
    )
    found = search(_Stepper(model, model.encoder(pixels)), settings, range(len(pixels)))
    return [[token - SPECIAL for token in row[0].tokens if token != END] for row in found]
