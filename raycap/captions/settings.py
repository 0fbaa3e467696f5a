"""Typed settings of the captioning methods."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raycap.decoding.settings import Decoding
from raycap.prompt_templates import fill, template_of
from raycap.settings import Settings

DEFAULT_MODEL = "Salesforce/instructblip-flan-t5-xl"
DEFAULT_PROMPT = "Write the caption of this radiology image."

Recipe = Literal["aueb", "ds4dh", "lora", "bridge", "full"]


class Lora(Settings):
    rank: int = Field(16, ge=1)
    """The rank of each adapter."""
    alpha: float = Field(32.0, gt=0)
    """An adapter's output is scaled by alpha / rank."""
    dropout: float = Field(0.05, ge=0, lt=1)
    """The dropout rate on each adapter's input."""


class QFormer(Settings):
    """The shape of a new Q-Former."""

    queries: int = Field(8, ge=1)
    """How many query tokens carry an image to the language model."""
    layers: int = Field(2, ge=1)
    """The number of transformer layers."""
    heads: int = Field(4, ge=1)
    """The number of attention heads."""
    head_width: int = Field(64, ge=1)
    """The size of each attention head."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """The dropout rate."""


THINNEST = 8
"""Under `own_shape`, an image keeps its bars if one side would be over this many times the other."""


class Viewing(Settings):
    """How a vision-language model's processor shows it an image."""

    split_images: bool = False
    """Let SmolVLM or Idefics cut an image into tiles beside the whole, for up to 17 times the work."""
    tile: int | None = Field(None, ge=1)
    """The side in pixels at which SmolVLM or Idefics3 sees an image or a tile. By default, the model's own.
    Half the side takes about a quarter of the time, and leaves a quarter of the tokens."""
    own_shape: bool = False
    """Cut off the black bars around each image, so that Qwen-VL sees it at its own aspect ratio, with no more
    tokens than that takes. It is meant for `decode` with `shape: pad`."""


class Quoting(Settings):
    """How the captions of similar images, and the names of concepts, go into a prompt."""

    # The instruction comes first, because a prompt that is too long loses its end.
    template: Annotated[str, template_of("prompt", "references")] = (
        "{prompt} Similar images have these captions:\n{references}"
    )
    """The whole prompt. {prompt} is the instruction, and {references} the captions as numbered lines."""
    words: int = Field(60, ge=1)
    """Each quoted caption is cut to this many words."""
    concepts: Annotated[str, template_of("prompt", "concepts")] = "{prompt} It may show: {concepts}."
    """The instruction for an image that has concepts. {concepts} is their names, between semicolons."""

    def added_to(self, prompt: str, references: Sequence[str], concepts: Sequence[str] = ()) -> str:
        if concepts:
            prompt = fill(self.concepts, prompt=prompt, concepts="; ".join(concepts))
        if not references:
            return prompt
        listed = (
            f"{number}. {' '.join(text.split()[: self.words])}" for number, text in enumerate(references, 1)
        )
        return fill(self.template, prompt=prompt, references="\n".join(listed))


class Drawing(Settings):
    """How samples are drawn."""

    temperature: float = Field(1.0, gt=0)
    """In sampling, above 1 makes unlikely tokens likelier, and below 1 rarer."""
    min_tokens: int = Field(5, ge=0)
    """The fewest tokens in a sample."""
    max_tokens: int = Field(60, ge=1, le=1024)
    """The most tokens in a sample."""
    no_repeat_ngram: int = Field(0, ge=0)
    """No run of this many tokens is written twice. 0 is no limit."""


class Exploring(Drawing):
    """How Mixer draws its samples."""

    method: Literal["top_p", "diverse_beams"] = "top_p"
    """`top_p` draws the samples at random, and `diverse_beams` takes them from a diverse beam search."""
    top_p: float = Field(0.95, gt=0, le=1)
    """In sampling, draw only from the likeliest tokens that add up to this probability."""
    diversity: float = Field(1.0, ge=0)
    """In diverse beam search, what a group pays for each earlier beam that took the same token."""
    exact: bool = False
    """It has no effect, since a sample is always scored as it was drawn. Stored runs may name it."""


class Rewarding(Settings):
    """What the methods share that learn from a reward."""

    cut_penalty: float = Field(0.1, ge=0)
    """Taken from the reward of a caption that reaches `explore.max_tokens` without ending."""
    explore: Drawing = Drawing()
    """How the samples are drawn."""

    @model_validator(mode="after")
    def _has_lengths(self) -> Self:
        if self.explore.min_tokens > self.explore.max_tokens:
            raise ValueError("explore.min_tokens is above explore.max_tokens")
        return self

    def _decoding(self, **more: Any) -> Decoding:
        return Decoding(**self.explore.model_dump(exclude={"method", "exact"}) | more)

    def sampling(self, seed: int) -> Decoding:
        raise NotImplementedError

    def greedy(self) -> Decoding:
        return self._decoding(beams=1)


class Mixing(Rewarding):
    alpha: float = Field(1.0, ge=0, le=1)
    """The weight of the reward's term in the loss. Cross-entropy has the rest."""
    rising: bool = True
    """Raise alpha epoch by epoch: epoch e of E uses alpha * e / E."""
    samples: int = Field(1, ge=1, le=32)
    """How many captions to draw for each image."""
    baseline: Literal["greedy", "others"] = "greedy"
    """What a sample's reward is compared with: that of the `greedy` caption, or the mean of the image's
    `others`."""
    explore: Exploring = Exploring()
    """How the samples are drawn."""

    @model_validator(mode="after")
    def _can_explore(self) -> Self:
        if self.baseline == "others" and self.samples < 2:
            raise ValueError("the baseline `others` needs at least 2 samples")
        return self

    def sampling(self, seed: int) -> Decoding:
        if self.explore.method == "top_p":
            return self._decoding(sample=True, candidates=self.samples, seed=seed)
        groups = self.samples + (self.baseline == "greedy")
        return self._decoding(beams=groups, groups=groups, candidates=groups)

    def scored_as(self) -> Decoding | None:
        """The sampling under which a sample is scored. None is the model's own distribution."""
        return self._decoding(sample=True) if self.explore.method == "top_p" else None


class Grouping(Rewarding):
    samples: int = Field(4, ge=2, le=32)
    """How many captions to draw for each image. They are its group."""
    clip: float = Field(0.2, gt=0, lt=1)
    """A token's probability gains nothing from moving further than this share from the one that drew it."""
    kl: float = Field(0.04, ge=0)
    """The weight of the KL divergence from the model that this step starts from. 0 saves a pass."""
    updates: int = Field(1, ge=1, le=16)
    """How many optimizer updates learn from each batch of samples."""

    def sampling(self, seed: int) -> Decoding:
        return self._decoding(sample=True, candidates=self.samples, seed=seed)
