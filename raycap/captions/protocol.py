"""What training, decoding and export need of a captioner, whichever family its model is of."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from raycap.captions.drawn import as_drawn
from raycap.captions.settings import Lora, Recipe
from raycap.chat.loading import text_of
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import NO_START, Stepper
from raycap.models.padding import places_of
from raycap.pretrained import Source
from raycap.thoughts import Marks, answer_in

IGNORED = -100
MAX_PROMPT_TOKENS = 1024
MOST_EXACT_LOGITS = 2**27
"""How many logits a loss holds in fp32 at once."""

Reading = Any
"""All that the decoder needs of images and their prompts: a named tuple of tensors, `states` among them."""


class Unthinking(str):
    """A prompt that a chat model is to answer at once. An empty thought in these marks follows it."""

    marks: Marks

    @classmethod
    def of(cls, prompt: str, marks: Marks) -> "Unthinking":
        (made := cls(prompt)).marks = marks
        return made


class Text:
    """Captions to tokens, and back. A token's name in the user's text stays plain text."""

    tokenizer: Any
    ends: list[int]
    """The tokens that end a caption. Training teaches the first."""

    @property
    def end(self) -> int:
        return self.ends[0]

    def tokens(self, lines: list[str]) -> list[list[int]]:
        rows = self.tokenizer(lines, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return list(rows["input_ids"])

    def targets(self, captions: Sequence[str], limit: int) -> list[list[int]]:
        """Tokens to learn. A caption that is cut has no end token, so it does not teach stopping early."""
        rows = self.tokens([" ".join(caption.split()) for caption in captions])
        return [[*(token for token in row if token not in self.ends), self.end][:limit] for row in rows]

    def caption(self, tokens: Sequence[int]) -> str:
        return " ".join(answer_in(text_of(self.tokenizer, tokens, self.ends)).split())


class Captioner(nn.Module, ABC):
    """A model from its vision tokens on. With a `tower`, it takes uint8 images in their place."""

    text: Text
    language_model: Any
    """The part that LoRA adapts, and that `nf4` quantises."""
    tower: nn.Module | None
    checkpoints = False
    start = NO_START
    """The token that the decoder starts from, if it does not go on from its prompt."""

    @abstractmethod
    def tokenized(self, images: Tensor, prompts: Sequence[str]) -> dict[str, Tensor]:
        """The prompts as `read` takes them, on the host."""

    @abstractmethod
    def read(self, images: Tensor, **prompts: Tensor) -> Reading: ...

    @torch.no_grad()
    def skim(self, images: Tensor, **prompts: Tensor) -> Reading:
        """`read` with no gradient, by a quicker way if there is one."""
        return self.read(images, **prompts)

    @abstractmethod
    def logits(self, reading: Reading, labels: Tensor) -> Tensor:
        """(real labels, vocabulary). An image's rows of `labels` follow each other, and share its reading."""

    @abstractmethod
    def stepper(self, reading: Reading) -> Stepper: ...

    @abstractmethod
    def apply_recipe(self, recipe: Recipe, lora: Lora) -> None:
        """Leave only the recipe's weights to be trained. The vision tower never is."""

    @abstractmethod
    def published(self, source: Source) -> tuple[Any, Any]:
        """The whole transformers model that this one was loaded from, still mapped, and its processor."""

    def published_name(self, name: str) -> str:
        """What that model calls one of this one's modules or weights."""
        return name

    def fuse(self) -> None:
        """Compile the language model's layers for training, in a family that has such a form."""

    def fixed(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        """A family whose pass can be a CUDA graph pads the batch to one of few shapes, and adds `places`."""
        return batch

    def checkpoint_activations(self) -> None:
        self.checkpoints = True
        self.language_model.gradient_checkpointing_enable({"use_reentrant": False})

    def forward(
        self, images: Tensor, labels: Tensor, *, drawn_by: Decoding | None = None, **prompts: Tensor
    ) -> Tensor:
        return self.losses(self.read(images, **prompts), labels, drawn_by)

    def losses(self, reading: Reading, labels: Tensor, drawn_by: Decoding | None = None) -> Tensor:
        """The negative log-likelihood of each label token, and 0 for padding.

        With `drawn_by`, it is that of the distribution from which sampling under those settings draws.
        """
        return self.losses_of(self.logits(reading, labels), labels, drawn_by)

    def losses_of(
        self, logits: Tensor, labels: Tensor, drawn_by: Decoding | None = None, places: Tensor | None = None
    ) -> Tensor:
        """Many logits are scored a few at a time, and again in the backward pass.

        `places` says which of the flattened labels each logit is for. By default, they are the real ones.
        """
        places = places_of(labels != IGNORED) if places is None else places
        wanted, most = labels.flatten()[places], max(1, MOST_EXACT_LOGITS // logits.shape[-1])
        if len(logits) <= most:
            losses = self._scored(logits, wanted, labels, drawn_by)
        else:
            sizes: Any = most
            rows: Iterable[Tensor] = repeat(labels)
            if drawn_by is not None:  # The rules of sampling need whole captions.
                rows = labels.split(max(1, most * len(labels) // len(logits)))
                sizes = torch.stack([(each != IGNORED).sum() for each in rows]).tolist()
            scored = partial(checkpoint, self._scored, use_reentrant=False, preserve_rng_state=False)
            pieces = zip(logits.split(sizes), wanted.split(sizes), rows, strict=False)
            losses = torch.cat([scored(*piece, drawn_by) for piece in pieces])
        return losses.new_zeros(labels.numel()).index_copy(0, places, losses).view_as(labels)

    def _scored(self, logits: Tensor, wanted: Tensor, labels: Tensor, drawn_by: Decoding | None) -> Tensor:
        logits = logits.float()
        if drawn_by is not None:
            logits = as_drawn(logits, labels, labels != IGNORED, drawn_by, self.start, self.text.ends)
        return functional.cross_entropy(logits, wanted, ignore_index=IGNORED, reduction="none")

    def save(self, source: Source, folder: Path, adapter: bool = False) -> None:
        """Write a plain transformers folder with the processor. `source` is the model that it started from.

        With `adapter`, write only LoRA's adapters, as PEFT does. They must be all that was trained.
        """
        from raycap.captions.saving import save_adapter, save_merged

        (save_adapter if adapter else save_merged)(self, source, folder)
