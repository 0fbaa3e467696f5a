"""`train_captioner`: fine-tunes a captioner with cross-entropy.

The loss covers the caption and its end token, and never the prompt. The vision tower and the word tables are
always frozen.

The recipe `aueb` trains the last 4 tensors of Flan-T5-XL's decoder and the last 133 of the Q-Former, with the
Q-Former's embeddings, the queries, the projection and the output layer. `ds4dh` trains the last 38 and 173. A
model of another depth trains the same share.

A step that continues from a 4-bit captioner must set `quantize` too. ZeRO 3 does not shard 4-bit weights.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, NamedTuple, cast

from pydantic import Field

from raycap.captions.settings import DEFAULT_PROMPT, Lora, Quoting, Recipe
from raycap.corpus.extra.study_text import text_for, text_of
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.prompt_templates import fields_of
from raycap.settings import Quantize
from raycap.sizing import memory, shapes
from raycap.sizing.memory import Estimate
from raycap.sizing.shapes import Weights
from raycap.sizing.sizes import TOKENS_IN_A_WORD, Sizes
from raycap.steps.captions.instructblip import captioning_sizes
from raycap.steps.captions.prompt_inputs import Prompting, prompter
from raycap.steps.captions.stored_thoughts import thinking_template
from raycap.steps.captions.vision_tokens import VisionTokens, base_captioner, captioner_input, is_vlm
from raycap.steps.concepts.knn import Knn
from raycap.steps.core.contract import Context, Facts, Input, Node, Step
from raycap.steps.core.corrections import Correction, Stored
from raycap.steps.core.learner import Learner
from raycap.steps.core.stored_runs import ROUNDED_START, is_published_in_bf16, ran_in_bf16
from raycap.steps.core.training import Encode, Labelled, TrainingStep, mapped_weights, train
from raycap.training.settings import Training

if TYPE_CHECKING:
    from raycap.captions.protocol import Captioner
    from raycap.models.devices import Device
    from raycap.training.objective import Objective


class Example(NamedTuple):
    id: str
    caption: str
    prompt: str


def taught(model: Node) -> tuple[str, Quoting]:
    """A model's prompt and quoting. One that goes on from another keeps whichever it does not change."""
    if not isinstance(step := model.step, TrainCaptioner):
        return DEFAULT_PROMPT, Quoting()
    prompt, quoting = taught(model.input("model")) if step.model else (DEFAULT_PROMPT, Quoting())
    return (
        prompt if step.prompt == DEFAULT_PROMPT else step.prompt,
        quoting if step.quoting == Quoting() else step.quoting,
    )


def require_same_base(node: Node, field: str = "model") -> None:
    model, tokens = node.input(field), node.input("features")
    base = model.input("features").input("model") if model.step.yields == "captioner" else model
    if base is not tokens.input("model"):
        raise InputError(
            f"its {field} comes from '{base.name}', but its features from '{tokens.input('model').name}'"
        )


def has_adapters(model: Node) -> bool:
    if not isinstance(step := model.step, TrainCaptioner):
        return False
    return step.recipe == "lora" or (step.model is not None and has_adapters(model.input("model")))


def _began_rounded(stored: Stored) -> bool:
    base = stored.node.input("features").input("model").models.get("model")
    return ran_in_bf16(stored) and bool(stored.node.step.model or not is_published_in_bf16(base))


def merged_adapters(field: str) -> Correction:
    """For a step that runs the captioner that this field names."""
    return Correction(
        "merged-adapters",
        "rows",
        "an earlier raycap added LoRA's adapters into bf16 weights, which rounded much of their change away",
        lambda stored: any(map(has_adapters, stored.node.inputs.get(field, ()))) and ran_in_bf16(stored),
    )


def _require_held_out(concepts: Node) -> None:
    """A tagger is far better on the images that it learnt from, so a captioner would trust it too much."""
    for source in concepts.lineage():
        step = source.step
        learnt = isinstance(step, Learner) and step.learns == "concepts" and "train" in step.fit_splits()
        if learnt and not isinstance(step, Knn) and step.yields != "concepts":
            raise InputError(
                f"its concepts come from '{source.name}', which learnt them from the same images. Take them "
                "from `knn`, which leaves each image out, from out-of-fold scores by `import_scores`, or "
                "from `gold_concepts`"
            )


class TrainCaptioner(TrainingStep, Prompting):
    kind = "train_captioner"
    yields = "captioner"
    learns = "captions"
    corrections: ClassVar[tuple[Correction, ...]] = (
        Correction("rounded-start", "fit", ROUNDED_START, _began_rounded),
        thinking_template("fit"),
    )

    features: Annotated[str, Input("tokens")]
    """The step that gives the vision tokens."""
    model: Annotated[str | None, Input("captioner")] = None
    """A trained captioner to go on from. By default, the features' base model."""
    quoting: Quoting = Quoting()
    """How the neighbours' captions and the concepts go into the prompt."""
    recipe: Recipe = "lora"
    """Which weights are trained. `bridge` is the Q-Former and its projection, `lora` adds adapters on the
    language model, and `full` adds its layers. `aueb` and `ds4dh` are the papers' choices. A `vlm` has
    no Q-Former, and takes `lora` or `full`."""
    lora: Lora = Lora()
    """The adapters of the recipe `lora`."""
    quantize: Literal["nf4"] | None = None
    """`nf4` holds the language model's frozen layers in 4 bits. It needs the recipe `lora` or `bridge`, and
    the extra `nf4`."""
    qformer_rate: float = Field(1.0, gt=0)
    """A factor on the Q-Former's learning rate. At a high rate, a new one can stop passing the image on."""
    prompt: str = Field(DEFAULT_PROMPT, min_length=1)
    """The instruction that the model is given with each image. {Name} stands for the study's text in that
    column, and {prior} for the patient's last earlier report."""
    max_tokens: int = Field(128, ge=1, le=1024)
    """A gold caption is cut to this many tokens."""
    train: Training = Training(clip=1.0)
    """The settings of training: epochs, batch size, learning rate and so on."""

    def uses(self, label: str) -> bool:
        return bool(label.strip())

    def check(self, node: Node) -> None:
        super().check(node)
        if is_vlm(node.input("features")) and (self.recipe not in ("lora", "full") or self.qformer_rate != 1):
            raise InputError("a vlm has no Q-Former. Use the recipe `lora` or `full`, and no `qformer_rate`")
        if self.concepts:
            _require_held_out(node.input("concepts"))
        if self.model:
            require_same_base(node)
            if getattr(node.input("model").step, "quantize", None) and not self.quantize:
                raise InputError(
                    f"'{self.model}' was trained on 4-bit weights, so set `quantize: nf4` here too"
                )
        if self.quantize and self.recipe not in ("lora", "bridge"):
            raise InputError(
                f"4-bit weights cannot be trained, as the recipe '{self.recipe}' would. Use `lora`"
            )

    def instruction(self, node: Node) -> str:
        return taught(node)[0]

    def fit(self, context: Context) -> Facts:
        return train(context, self, partial(self._objective, context.node), self.examples(context))

    def examples(self, context: Context) -> tuple[Labelled, Labelled]:
        node = context.node
        found = {
            name: {key: row for split in self.fit_splits() for key, row in source.predictions(split).items()}
            for name, source in self.prompt_inputs(node).items()
        }
        prompt = prompter(*taught(node), self.named_in_prompts(context.corpus))

        corpus, fields = context.corpus, self.text_fields(node)

        def prompted(part: Labelled, splits: Sequence[str]) -> Labelled:
            """Where two splits have the same ID, it is the last one's."""
            text: dict[str, dict[str, str]] = {}
            for split in splits if fields else ():
                own = text_of(corpus, split, fields)
                text |= {key: text_for(own, key) for key in corpus.split(split).ids}

            def example(key: str, caption: str) -> Example:
                rows = {name: each.get(key, ()) for name, each in found.items()}
                return Example(key, caption, prompt(**rows, text=text.get(key)))

            return Labelled(part.shards, {key: example(key, caption) for key, caption in part.labels.items()})

        first, second = self.labelled(context, captioner_input(node.input("features")))
        return prompted(first, self.fit_splits()[::-1]), prompted(second, self.fit_splits())

    def _started(self, node: Node, tokens: Node, device: "Device") -> "Captioner":
        """The model before this step's training, with no weight rounded."""
        from raycap.captions.adapters import merge_into_trained

        if self.model:
            earlier = node.input("model")
            model = cast(TrainCaptioner, earlier.step).finished(earlier, tokens, device)
        else:
            model = base_captioner(tokens, device, unrounded=True)
        model.apply_recipe(self.recipe, self.lora)
        merge_into_trained(model)
        return model

    def finished(self, node: Node, tokens: Node, device: "Device") -> "Captioner":
        from raycap.captions.adapters import finish_lora
        from raycap.training.objective import adopt_trained

        model = self._started(node, tokens, device)
        adopt_trained(model, mapped_weights(node.fit))
        if self.recipe == "lora":
            finish_lora(model)
        return model

    def _model(self, node: Node, tokens: Node, device: "Device") -> "Captioner":
        from raycap.captions.adapters import fit_frozen_layers

        model = self._started(node, tokens, device)
        fit_frozen_layers(model, device, self.quantize == "nf4")
        return model

    def _objective(self, node: Node, device: "Device") -> tuple["Objective", Encode]:
        from raycap.captions.objective import Prompted, PromptedObjective

        model = self._model(node, node.input("features"), device)

        def encode(examples: list[Example]) -> list[Prompted]:
            rows = model.text.targets([example.caption for example in examples], self.max_tokens)
            return [Prompted(tokens, example.prompt) for tokens, example in zip(rows, examples, strict=True)]

        return PromptedObjective(model, self.qformer_rate), encode

    def trained(self, node: Node, tokens: Node, device: "Device", nf4: bool = False) -> "Captioner":
        """It computes what training validated, once the device serves it, unless `nf4` rounds it."""
        import torch

        from raycap.captions.adapters import fit_frozen_layers, merge_lora

        model, nf4 = self.finished(node, tokens, device), nf4 or self.quantize == "nf4"
        if device.dtype == torch.float32 and not nf4 and has_adapters(node):
            merge_lora(model)
        fit_frozen_layers(model, device, nf4)
        return model

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        return self._estimate(node, placement, sizes, min(self.max_tokens, sizes.caption_tokens), 1, False)

    def _estimate(
        self, node: Node, placement: Placement, sizes: Sizes, written: int, copies: int, decodes: bool
    ) -> Estimate:
        """Each image has `copies` texts of `written` tokens."""
        (model, weights, prompt), size = (
            captioner_sizes(node, self, sizes),
            memory.value_bytes(self.precision, placement),
        )
        recomputes, reads_once = bool(self.train.activation_checkpointing), is_vlm(node.input("features"))
        row = memory.learning_to_write(
            model.captioner.stack, prompt, written, copies, size, recomputes, reads_once
        )
        if model.across:
            # The Q-Former looks at the image in every second layer.
            row += (
                size * sum(model.across.kept(prompt, seen, recomputes) for seen in (0, model.positions)) / 2
            )
        working = memory.rows_in_a_pass(self.train, placement) * row
        return memory.training(weights, working, size, self.train, placement, self.quantize == "nf4", decodes)


def served(model: Node, tokens: Node, device: "Device", quantize: Quantize | None = None) -> "Captioner":
    """A trained captioner or a base model, ready for inference."""
    from raycap.captions.adapters import fit_frozen_layers
    from raycap.models.byte_linear import use_int8_weights

    nf4 = quantize == "nf4"
    if isinstance(model.step, TrainCaptioner):
        captioner = model.step.trained(model, tokens, device, nf4)
    else:
        captioner = base_captioner(tokens, device, unrounded=nf4)
        fit_frozen_layers(captioner, device, nf4)
    if quantize == "int8":
        use_int8_weights(captioner.language_model, device.where)
    return device.serve(captioner)


def captioner_sizes(node: Node, trainer: Step, sizes: Sizes) -> tuple[shapes.Captioning, Weights, int]:
    """The model, the weights that the step loads, and the tokens of its prompt."""
    tokens = node.input("features")
    recipe = (trainer.recipe, trainer.lora) if isinstance(trainer, TrainCaptioner) else ()
    model = captioning_sizes(tokens, sizes, *recipe)
    tower = 0 if cast(VisionTokens, tokens.step).store else model.tower_weights
    prompt, quoting = taught(node if trainer is node.step else node.input("model"))
    quoted = sum(getattr(each.step, "count", 0) for each in node.inputs.get("neighbours", ()))
    length = TOKENS_IN_A_WORD * len(prompt.split()) + quoted * min(
        TOKENS_IN_A_WORD * quoting.words, sizes.caption_tokens
    )
    length += len(fields_of(prompt)) * sizes.caption_tokens
    weights = model.captioner.weights
    return model, replace(weights, total=weights.total + tower), model.queries + round(length)
