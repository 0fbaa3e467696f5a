"""A vision-language model from its vision tokens on. Those that chat read them as part of the prompt."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from raycap.captions.adapters import add_lora
from raycap.captions.protocol import IGNORED, Captioner
from raycap.captions.settings import Lora, Recipe, Viewing
from raycap.captions.vlm import own_shape
from raycap.captions.vlm.chat_text import ChatText
from raycap.captions.vlm.loading import load_whole, name_of
from raycap.decoding.decoder_only.attention import OWN
from raycap.decoding.decoder_only.layers import fuse_decoder
from raycap.decoding.decoder_only.passes import Prompts, label_states
from raycap.decoding.generators import shared_prompt_stepper
from raycap.decoding.stepper import Stepper
from raycap.models.views import used_slots
from raycap.pretrained import Source


class VlmCaptioner(Captioner):
    """Holds some parts of a transformers model under names that are the same for all models."""

    def __init__(
        self, whole: Any, parts: dict[str, nn.Module], viewing: Viewing, tower: nn.Module | None
    ) -> None:
        super().__init__()
        self.names = {name: name_of(part, whole) for name, part in parts.items()}
        for name, part in parts.items():
            self.add_module(name, part)
        self.viewing, self.tower = viewing, tower

    def apply_recipe(self, recipe: Recipe, lora: Lora) -> None:
        language = self.language_model
        self.requires_grad_(False)
        if recipe == "lora":
            add_lora(language, lora)
            return
        language.requires_grad_(True)
        # Nearly all rows of a word table see no gradient, yet they would fill the optimizer.
        for table in filter(None, (language.get_input_embeddings(), language.get_output_embeddings())):
            table.requires_grad_(False)

    def published(self, source: Source) -> tuple[Any, Any]:
        return load_whole(source, self.viewing)

    def published_name(self, name: str) -> str:
        part, dot, rest = name.partition(".")
        return self.names[part] + dot + rest

    def studies(self, rows: Tensor) -> Tensor:
        """Rows of pixels or tokens, with an axis for a study's images even where each has one."""
        return rows[:, None] if rows.ndim == (3 if self.tower is None else 4) else rows

    def vision_tokens(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """(studies, slots, tokens, width), and which slots hold an image."""
        rows = self.studies(rows)
        return rows if self.tower is None else self.tower.eval()(rows), used_slots(rows)


class ChatCaptioner(VlmCaptioner):
    text: ChatText
    head: nn.Module

    def __init__(self, whole: Any, viewing: Viewing, tower: nn.Module | None = None) -> None:
        parts = {"language_model": whole.get_decoder(), "head": whole.get_output_embeddings()}
        super().__init__(whole, parts, viewing, tower)
        # For good, because with checkpoints the layers run again in the backward pass.
        self.language_model.config._attn_implementation = OWN

    def fuse(self) -> None:
        fuse_decoder(self.language_model)

    def tokenized(self, images: Tensor, prompts: Sequence[str]) -> dict[str, Tensor]:
        rows = self.studies(images)
        used = used_slots(rows)
        if self.viewing.own_shape:
            grids = own_shape.Grids(self.text.processor.image_processor)
            sizes = grids.unit * (grids.of_pixels if self.tower else own_shape.grids_in)(rows[used])
        else:
            sizes = torch.full((int(used.sum()), 2), self.text.side)
        studies = sizes.cpu().split(used.sum(1).tolist())
        return self.text.prompts(prompts, [tuple(map(tuple, each.tolist())) for each in studies])

    def read(self, images: Tensor, **prompts: Tensor) -> Prompts:
        tokens, slots = self.vision_tokens(images)
        prompt, mask = prompts["prompt"], prompts["prompt_mask"]
        is_image = (prompt == self.text.image_token) & mask.bool()
        states = self.language_model.get_input_embeddings()(prompt.masked_fill(is_image, 0))
        shown = tokens[slots]
        listed = shown[own_shape.is_token(shown)] if self.viewing.own_shape else shown.flatten(0, 1)
        levels = listed.to(states.dtype).unflatten(1, (-1, states.shape[2]))
        return Prompts(
            states.index_put((is_image,), levels[:, 0]),
            mask,
            prompts.get("positions"),
            ((is_image.cumsum(1) - 1) // tokens.shape[2] + 1) * is_image,
            levels[:, 1:] if levels.shape[1] > 1 else None,
        )

    def logits(self, reading: Prompts, labels: Tensor) -> Tensor:
        return self.head(label_states(self.language_model, reading, labels, labels != IGNORED))

    def stepper(self, reading: Prompts) -> Stepper:
        return shared_prompt_stepper(self.language_model, self.head, reading, self.text.ends)
