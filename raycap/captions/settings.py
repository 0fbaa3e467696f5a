"""Typed settings of the captioning methods."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raycap.models.decoding.settings import Decoding
from raycap.prompt_templates import fill, template_of
from raycap.settings import Settings

DEFAULT_MODEL = "Salesforce/instructblip-flan-t5-xl"
DEFAULT_PROMPT = "Write the caption of this radiology image."

Recipe = Literal["aueb", "ds4dh", "lora", "bridge", "full"]


class Lora(Settings):
    rank: int = Field(16, ge=1)
    alpha: float = Field(32.0, gt=0)
    dropout: float = Field(0.05, ge=0, lt=1)


class QFormer(Settings):
    """The shape of a new Q-Former."""

    queries: int = Field(8, ge=1)
    layers: int = Field(2, ge=1)
    heads: int = Field(4, ge=1)
    head_width: int = Field(64, ge=1)
    dropout: float = Field(0.1, ge=0, lt=1)


class Quoting(Settings):
    """How the captions of similar images go into a prompt."""

    # The instruction comes first, because a prompt that is too long loses its end.
    template: Annotated[str, template_of("prompt", "references")] = (
        "{prompt} Similar images have these captions:\n{references}"
    )
    words: int = Field(60, ge=1)

    def added_to(self, prompt: str, references: Sequence[str]) -> str:
        if not references:
            return prompt
        listed = (
            f"{number}. {' '.join(text.split()[: self.words])}" for number, text in enumerate(references, 1)
        )
        return fill(self.template, prompt=prompt, references="\n".join(listed))


class Exploring(Settings):
    """How Mixer draws its samples."""

    method: Literal["top_p", "diverse_beams"] = "top_p"
    top_p: float = Field(0.95, gt=0, le=1)
    temperature: float = Field(1.0, gt=0)
    diversity: float = Field(1.0, ge=0)
    min_tokens: int = Field(5, ge=0)
    max_tokens: int = Field(60, ge=1, le=1024)
    no_repeat_ngram: int = Field(0, ge=0)


class Mixing(Settings):
    alpha: float = Field(1.0, ge=0, le=1)
    rising: bool = True
    """Epoch e of E, counted from 1, then uses alpha * e / E."""
    samples: int = Field(1, ge=1, le=32)
    baseline: Literal["greedy", "others"] = "greedy"
    """`others` is the mean reward of the image's other samples."""
    cut_penalty: float = Field(0.1, ge=0)
    explore: Exploring = Exploring()

    @model_validator(mode="after")
    def _can_explore(self) -> Self:
        if self.baseline == "others" and self.samples < 2:
            raise ValueError("the baseline `others` needs at least 2 samples")
        if self.explore.min_tokens > self.explore.max_tokens:
            raise ValueError("explore.min_tokens is above explore.max_tokens")
        return self

    def _decoding(self, **more: Any) -> Decoding:
        return Decoding(**self.explore.model_dump(exclude={"method"}), **more)

    def greedy(self) -> Decoding:
        return self._decoding(beams=1)

    def sampling(self, seed: int) -> Decoding:
        if self.explore.method == "top_p":
            return self._decoding(sample=True, candidates=self.samples, seed=seed)
        groups = self.samples + (self.baseline == "greedy")
        return self._decoding(beams=groups, groups=groups, candidates=groups)
