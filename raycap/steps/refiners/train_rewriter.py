"""`train_fuser` and `train_aligner`: fine-tune an encoder-decoder to turn drafts into the gold caption."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field, field_validator

from raycap.corpus.tables.labels import Task
from raycap.decoding.settings import Decoding
from raycap.engine.resources import Placement, Resources, Work
from raycap.errors import InputError
from raycap.files import address
from raycap.models import kinds
from raycap.pretrained import Source
from raycap.prompt_templates import fields_of, fill, template_of
from raycap.refiners.prompts import ALIGN, FUSE, numbered, one_line
from raycap.sizing import memory
from raycap.sizing.encoders import writer_of
from raycap.sizing.memory import Estimate
from raycap.sizing.sizes import TOKENS_IN_A_WORD, Sizes
from raycap.steps.core.contract import Context, Facts, File, Input, Model, Node, Product
from raycap.steps.core.corrections import Correction, Stored
from raycap.steps.core.stored_runs import ROUNDED_START, is_published_in_bf16, ran_in_bf16
from raycap.steps.core.training import Encode, Labelled, TrainingStep, load_weights, train
from raycap.steps.images.split import Split
from raycap.store.folder import Folder
from raycap.store.shards import joined, read_all
from raycap.training.settings import WEIGHTS, Training

if TYPE_CHECKING:
    from raycap.models.devices import Device
    from raycap.refiners.rewriter import Rewriter
    from raycap.training.objective import Objective

Examples = dict[str, tuple[str, str]]
"""Each image's prompt and gold caption."""


def _began_rounded(stored: Stored) -> bool:
    return ran_in_bf16(stored) and not is_published_in_bf16(stored.node.models["model"])


class TrainRewriter(TrainingStep):
    yields: ClassVar[Product] = "rewriter"
    learns: ClassVar[Task] = "captions"
    corrections = (Correction("rounded-start", "fit", ROUNDED_START, _began_rounded),)

    prompt: str
    """The model's input, with a field for the drafts."""
    prompt_tokens: int = Field(1000, ge=8)
    """The model's input is cut to this many tokens."""
    max_tokens: int = Field(128, ge=1, le=1024)
    """A gold caption is cut to this many tokens."""
    stop_on: Literal["rouge_l", "loss"]
    """What chooses the best epoch: the validation loss, or the ROUGE-L of captions written for validation."""
    decoding: Decoding = Decoding(beams=1, max_tokens=128)
    """How validation captions are written, for `stop_on: rouge_l`."""
    held_out: bool = False
    """Learn from the validation images, whose drafts are no better than those of new images."""
    held_out_valid: float = Field(0.1, gt=0, lt=1)
    """With `held_out`, the share of the validation images that still validates."""
    weights: Annotated[str | None, File()] = None
    """The `weights.safetensors` of an earlier training, to take as they are. `raycap refit` sets it."""

    @field_validator("prompt")
    @classmethod
    def _shows_the_drafts(cls, prompt: str) -> str:
        if not fields_of(prompt):
            raise ValueError(f"needs the field {{{min(fields_of(cls.model_fields['prompt'].default))}}}")
        return prompt

    @field_validator("decoding", mode="before")
    @classmethod
    def _over_the_default_decoding(cls, given: Any) -> Any:
        defaults = cls.model_fields["decoding"].default.model_dump(exclude_unset=True)
        return defaults | given if isinstance(given, dict) else given

    def prompt_for(self, drafts: Sequence[Sequence[str]]) -> str:
        """From one image's candidates in each step of `drafts`."""
        raise NotImplementedError

    def needs(self) -> tuple[Work, Resources] | None:
        return None if self.weights else super().needs()

    def still_reads(self, name: str) -> bool:
        return name != self.weights

    def fit_splits(self) -> tuple[str, ...]:
        if self.weights:
            return ()
        return self.corpus_splits("valid") if self.held_out else super().fit_splits()

    def memorises(self) -> tuple[str, ...]:
        return ("valid",) if self.held_out else ()

    def check(self, node: Node) -> None:
        super().check(node)
        if not self.held_out:
            return
        if (own := _draw(node)) and own.valid == 0:
            raise InputError("its split has `valid: 0`, which holds no image out")
        for source in dict.fromkeys(each for drafts in node.inputs["drafts"] for each in drafts.lineage()):
            if not isinstance(source.step, TrainingStep) or source.step.learns != "captions":
                continue
            if isinstance(source.step, TrainRewriter) and source.step.held_out:
                raise InputError(f"no image is held out: '{source.name}' learns from the same ones")
            theirs = _draw(source)
            if (theirs and theirs.identity()) != (own and own.identity()):
                raise InputError(
                    f"held_out needs the same `split` as '{source.name}', which wrote its drafts and may "
                    "otherwise have trained on their images"
                )

    def fit(self, context: Context) -> Facts:
        if self.weights:
            folder, _, name = address(self.weights).rpartition("/")
            context.node.fit.write(WEIGHTS, Folder(folder).read(name))
            return {}
        valid = self._examples(context, "valid")
        if self.held_out:
            if len(valid) < 2:
                raise InputError(f"{context.node.name}: held_out needs at least two validation images.")
            count = min(max(1, round(self.held_out_valid * len(valid))), len(valid) - 1)
            drawn = set(np.random.default_rng(self.train.seed).permutation(sorted(valid))[:count].tolist())
            learnt = {key: example for key, example in valid.items() if key not in drawn}
            valid = {key: example for key, example in valid.items() if key in drawn}
        else:
            learnt = self._examples(context, "train")
        build = partial(self._objective, context.node.models["model"])
        return train(context, self, build, (Labelled([], learnt), Labelled([], valid)))

    def _examples(self, context: Context, part: str) -> Examples:
        sources = [self.part(context, node, part) for node in context.node.inputs["drafts"]]
        labels = sources[0][1]
        rows = joined([read_all(shards, labels) for shards, _ in sources])
        examples = {
            key: (self.prompt_for(drafts), labels[key])
            for key, *drafts in zip(rows[0].ids, *(each.values for each in rows), strict=True)
            if labels[key].strip() and has_text(drafts)
        }
        if not examples:
            raise InputError(f"{context.node.name}: no image of '{part}' has both a draft and a caption.")
        return examples

    def _objective(self, source: Source, device: "Device") -> tuple["Objective", Encode]:
        from raycap.refiners.rewriter import Rewriter, RewriterObjective

        rewriter = Rewriter(source, self.prompt_tokens)
        objective = RewriterObjective(rewriter, self.decoding if self.stop_on == "rouge_l" else None)
        return objective, partial(rewriter.pairs, limit=self.max_tokens)

    def trained(self, node: Node, device: "Device") -> "Rewriter":
        from raycap.refiners.rewriter import Rewriter

        rewriter = Rewriter(node.models["model"], self.prompt_tokens)
        load_weights(rewriter.model, node.fit)
        device.serve(rewriter.model)
        return rewriter

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        model, size = writer_of(sizes.model(node.name)), memory.value_bytes(self.precision, placement)
        lengths = self.draft_tokens(node, sizes), min(self.max_tokens, sizes.caption_tokens)
        row = memory.learning_to_write(
            model.stack, *lengths, 1, size, bool(self.train.activation_checkpointing)
        )
        working, decodes = row * memory.rows_in_a_pass(self.train, placement), self.stop_on == "rouge_l"
        return memory.training(model.weights, working, size, self.train, placement, decodes=decodes)

    def draft_tokens(self, node: Node, sizes: Sizes) -> int:
        drafts = len(node.inputs["drafts"]) * getattr(self, "per_step", 1)
        return min(
            self.prompt_tokens,
            round(TOKENS_IN_A_WORD * len(self.prompt.split())) + drafts * sizes.caption_tokens,
        )


class TrainFuser(TrainRewriter):
    """Fine-tunes an encoder-decoder to merge several drafts into the gold caption: AUEB's LM-Fuser."""

    kind = "train_fuser"

    drafts: Annotated[list[str], Input("captions")] = Field(min_length=1)
    """The steps whose captions it learns to fuse."""
    per_step: int = Field(1, ge=1, le=64)
    """How many of each step's candidates it reads."""
    model: Annotated[str, Model(kinds.ENCODER_DECODER)] = "google/flan-t5-large"
    """A pretrained encoder-decoder: a hub name or a folder."""
    prompt: Annotated[str, template_of("drafts")] = FUSE
    """The model's input. {drafts} becomes numbered lines."""
    stop_on: Literal["rouge_l", "loss"] = "rouge_l"
    """What chooses the best epoch: the validation loss, or the ROUGE-L of captions written for validation."""
    train: Training = Training(clip=1.0)
    """The settings of training: epochs, batch size, learning rate and so on."""

    def prompt_for(self, drafts: Sequence[Sequence[str]]) -> str:
        # A step with too few candidates leaves its lines blank, so a number always means the same source.
        lines = (text for row in drafts for text in [*row, *[""] * self.per_step][: self.per_step])
        return fill(self.prompt, drafts=numbered(lines))


class TrainAligner(TrainRewriter):
    """Fine-tunes an encoder-decoder to correct one draft into the gold caption: DS4DH's alignment model.

    With `held_out`, whatever uses this model is scored only on dev and test. To have more held-out drafts,
    give this step and the captioner's training the same `split` step, with a larger `valid`. Both hold for
    `train_fuser` too.
    """

    kind = "train_aligner"

    drafts: Annotated[str, Input("captions")]
    """The step whose captions it learns to correct."""
    model: Annotated[str, Model(kinds.ENCODER_DECODER)] = "GanjinZero/biobart-v2-large"
    """A pretrained encoder-decoder: a hub name or a folder."""
    prompt: Annotated[str, template_of("draft")] = ALIGN
    """The model's input. It must hold {draft}."""
    stop_on: Literal["rouge_l", "loss"] = "loss"
    """What chooses the best epoch: the validation loss, or the ROUGE-L of captions written for validation."""
    train: Training = Training(learning_rate=3e-5, epochs=20, clip=1.0)
    """The settings of training: epochs, batch size, learning rate and so on."""

    def prompt_for(self, drafts: Sequence[Sequence[str]]) -> str:
        return fill(self.prompt, draft=one_line("".join(drafts[0][:1])))


def has_text(drafts: Sequence[Sequence[str]]) -> bool:
    return any(text.strip() for row in drafts for text in row)


def _draw(node: Node) -> Split | None:
    step = node.input("split").step if "split" in node.inputs else None
    return step if isinstance(step, Split) else None
