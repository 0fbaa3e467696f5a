"""Prompts and captions as a chat model's own template and processor lay them out."""

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raycap.captions.protocol import MAX_PROMPT_TOKENS, Text, Unthinking
from raycap.chat.control_tokens import plain_for
from raycap.chat.loading import end_tokens
from raycap.chat.templates import ANSWERED, ASKED, conversation, lead_of
from raycap.errors import InputError
from raycap.models.padding import pad
from raycap.thoughts import skipping

_MOST_OPENINGS = 4096

Sizes = tuple[tuple[int, int], ...]
"""The height and width of each of a prompt's images."""


class _Opening(NamedTuple):
    """A conversation up to the end of its images."""

    tokens: list[int]
    replaces: int
    """How many tokens it has before the processor has given each image its places."""
    positions: Tensor | None


class ChatText(Text):
    """The processor needs images to lay out a prompt. Blank ones of the same sizes serve, once."""

    def __init__(self, whole: Any, processor: Any, side: int, rope_index: Callable[..., Any] | None) -> None:
        self.processor, self.tokenizer, self.side = processor, processor.tokenizer, side
        self.image_token, self.rope_index = whole.config.image_token_id, rope_index
        self.plain, self.openings = plain_for(self.tokenizer), dict[Sizes, _Opening]()

        self.cue, self.lead = conversation(processor, images=1).rpartition(ASKED)[2], lead_of(processor)
        after = conversation(processor, images=1, answer=ANSWERED).rpartition(ANSWERED)[2]
        ends = end_tokens(whole, self.tokenizer)
        closing = [token for token in self._ids([after])[0] if token in self.tokenizer.added_tokens_decoder]
        self.ends = list(dict.fromkeys([*closing[:1], *ends]))

    def _ids(self, texts: list[str]) -> list[list[int]]:
        return list(self.tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"])

    def _opening(self, images: Sizes) -> _Opening:
        if images not in self.openings:
            if len(self.openings) >= _MOST_OPENINGS:
                self.openings.clear()
            text, start = conversation(self.processor, images=len(images)), self.tokenizer.bos_token
            inputs = self.processor(
                text=[text],
                images=[[Image.new("RGB", (width, height)) for height, width in images]],
                add_special_tokens=not (start and text.startswith(start)),
                return_tensors="pt",
            )
            whole, bare = inputs["input_ids"][0].tolist(), self._ids([text])[0]
            after_images = whole[::-1].index(self.image_token)
            rest = min(_common(whole[::-1], bare[::-1]), after_images)
            if ASKED not in self.tokenizer.decode(whole[len(whole) - rest :]):
                raise InputError(
                    "This model's chat template puts the images after the prompt, not before it."
                )
            positions = self.rope_index(**inputs)[0][:, 0, :-rest].T if self.rope_index else None
            self.openings[images] = _Opening(whole[:-rest], len(bare) - rest, positions)
        return self.openings[images]

    def prompts(self, prompts: Sequence[str], images: Sequence[Sizes]) -> dict[str, Tensor]:
        openings = [self._opening(sizes) for sizes in images]
        texts = [self._asking(prompt, len(sizes)) for sizes, prompt in zip(images, prompts, strict=True)]
        rests = [row[opening.replaces :] for row, opening in zip(self._ids(texts), openings, strict=True)]
        tokens, mask = pad([opening.tokens + rest for opening, rest in zip(openings, rests, strict=True)])
        positions = [
            torch.cat([first, (first.max() + 1 + torch.arange(len(rest)))[:, None].expand(-1, 3)])
            for opening, rest in zip(openings, rests, strict=True)
            if (first := opening.positions) is not None
        ]
        more = {"positions": pad_sequence(positions, batch_first=True)} if positions else {}
        return {"prompt": tokens, "prompt_mask": mask, **more}

    def _asking(self, prompt: str, images: int) -> str:
        text = conversation(self.processor, self._cut(prompt), images)
        return text + skipping(text, prompt.marks) if isinstance(prompt, Unthinking) else text

    def _cut(self, prompt: str) -> str:
        """A long prompt loses its own end, and not the template's."""
        text = self.plain(prompt.strip())
        found = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        spans = found["offset_mapping"]
        return text[: spans[MAX_PROMPT_TOKENS][0]] if len(spans) > MAX_PROMPT_TOKENS else text

    def tokens(self, lines: list[str]) -> list[list[int]]:
        """Each follows the end of the prompt, since a word's tokens depend on what stands before it."""
        cue, *rows = self._ids([self.cue, *(self.cue + self.lead + self.plain(line) for line in lines)])
        return [row[_common(cue, row) :] for row in rows]


def _common(one: list[int], other: list[int]) -> int:
    """How many tokens they begin with alike."""
    return sum(takewhile(bool, map(int.__eq__, one, other)))
