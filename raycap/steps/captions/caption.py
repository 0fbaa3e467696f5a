"""`caption`: decodes one or more captions for each image.

An image's samples depend on its ID and the `seed`, and not on its batch. A candidate's stored score is what
the decoder ranked it by: its mean log-probability, at the default `length_penalty`.
"""

import json
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from raycap.captions.settings import Quoting
from raycap.decoding.settings import key_of
from raycap.engine.kept_models import kept
from raycap.engine.resources import Placement
from raycap.settings import Quantize
from raycap.sizing import memory
from raycap.sizing.memory import Estimate, Memory
from raycap.sizing.sizes import Sizes
from raycap.steps.captions.guided_decoding import Guided
from raycap.steps.captions.prompt_inputs import Prompter, Prompting, prompter
from raycap.steps.captions.stored_thoughts import THOUGHTS_IN_CAPTIONS, thinking_template
from raycap.steps.captions.train_captioner import (
    captioner_sizes,
    merged_adapters,
    require_same_base,
    served,
    taught,
)
from raycap.steps.captions.vision_tokens import captioner_input, is_vlm
from raycap.steps.core.contract import Context, Facts, Input, Node
from raycap.steps.core.inference import Int8Step, worker_device
from raycap.steps.core.stage import Compute, Site, Stage
from raycap.steps.images.decode import decoder_of
from raycap.turns import Turns

# The host memory that a sweep's trial process may fill with encoder outputs.
READINGS_BYTES = 2**32
_NAMES = "names.json"


class Caption(Int8Step, Guided, Prompting):
    kind = "caption"
    yields = "captions"
    shares = "model"
    corrections = (merged_adapters("model"), thinking_template("rows"), THOUGHTS_IN_CAPTIONS)

    model: Annotated[str, Input("captioner", "instructblip", "vlm")]
    """The step that gives a trained captioner, or a base model."""
    features: Annotated[str, Input("tokens")]
    """The step that gives the vision tokens."""
    prompt: str | None = Field(None, min_length=1)
    """The instruction for the model, with any placeholders. By default, the one that it was trained with."""
    quoting: Quoting | None = None
    """How the neighbours' captions and the concepts go into the prompt. By default, as in training."""
    quantize: Quantize | None = None
    """`int8` holds the language model's layers in 8 bits, and `nf4` in 4, which changes the captions a
    little. `nf4` needs the extra `nf4`. A captioner that was trained in 4 bits always runs so."""

    def check(self, node: Node) -> None:
        super().check(node)
        require_same_base(node)
        self.require_as_trained(node, node.input("model"))

    @property
    def fits(self) -> bool:
        return self.concepts is not None

    def fit(self, context: Context) -> Facts:
        """Keeps the concepts' names, because `predict` has no corpus."""
        context.node.fit.write(_NAMES, json.dumps(self.named_in_prompts(context.corpus)).encode())
        return {}

    def stage(self, site: Site) -> Stage:
        node = site.node
        inputs = [
            captioner_input(node.input("features")),
            *self.prompt_inputs(node).values(),
            *self.guidance_inputs(node),
        ]
        room = READINGS_BYTES if site.is_trial else 0
        load = partial(self._load, node, site.placement, room, site.images_a_worker, site.turns)
        # A batch that is larger than the engine's slots lets it refill them.
        on_gpu = 1024 if is_vlm(node.input("features")) else 256
        batch = self.batch(site.placement, 64, on_gpu)
        return Stage(inputs, load, batch, takes_tensors=True, reads_text=self.text_fields(node))

    def instruction(self, node: Node) -> str:
        return self.prompt or taught(node.input("model"))[0]

    def prompter_of(self, node: Node, instruction: str | None = None) -> Prompter:
        quoting = self.quoting or taught(node.input("model"))[1]
        names = json.loads(node.fit.read(_NAMES)) if self.concepts else {}
        return prompter(instruction or self.instruction(node), quoting, names)

    def _load(
        self, node: Node, placement: Placement, room: int, expected: int, turns: Turns | None
    ) -> Compute:
        from raycap.captions.generate import Readings, asked_again, captions_from, captions_of, write_captions
        from raycap.decoding.decoder_only.attention import shares_prompts
        from raycap.decoding.decoder_only.layers import FusedInTime
        from raycap.decoding.shared import SharedSearch

        device, source, tokens = (
            worker_device(placement, self.precision),
            node.input("model"),
            node.input("features"),
        )
        prompt, fields = self.prompter_of(node), list(self.prompt_inputs(node))
        reads_text = bool(self.text_fields(node))
        key = (source.fit.address, repr(tokens.step), decoder_of(tokens.input("images")).size, device)
        model = kept((key, self.quantize), partial(served, source, tokens, device, self.quantize))
        rows = frozenset(result.name for result in tokens.rows.values())
        readings = kept((key, self.quantize, rows), partial(Readings, model, room))
        guide = self.guide(node, model.text.tokenizer)
        timed = FusedInTime(model.language_model, expected)
        is_joinable = not self.dmmcs and shares_prompts(model.language_model.config)
        shared = SharedSearch(self, turns) if turns and is_joinable else None

        def compute(ids: list[str], images: np.ndarray, *more: Any) -> list[list[str]]:
            found, tags = dict(zip(fields, more, strict=False)), [*more[len(fields) :]]
            found |= {"text": tags.pop()} if reads_text else {}
            prompts = [prompt(**{name: rows[row] for name, rows in found.items()}) for row in range(len(ids))]
            reading = readings.of(ids, lambda: device.put(images), prompts)
            keys = [key_of(key) for key in ids]
            with timed.batch(len(ids)):
                if shared:
                    written = captions_of(model, shared(model.stepper(reading), keys), self)
                else:
                    written = captions_from(model, reading, self, keys, guide(*tags))
            if again := asked_again(model, prompts, written):
                seeds, *own = ([each[row] for row in again] for each in (keys, *tags))
                shown = device.put(images[list(again)])
                anew = write_captions(model, shown, list(again.values()), self, seeds, guide(*own))
                for row, captions in zip(again, anew, strict=True):
                    written[row] = captions
            return [[each.text for each in row] for row in written]

        return compute

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        trainer, size = node.input("model").step, memory.value_bytes(self.precision, placement)
        model, weights, prompt = captioner_sizes(node, trainer, sizes)
        row = memory.writing(model.captioner.stack, prompt, self.max_tokens, self.sequences, size)
        row += size * model.stored
        rows = min(self.batch(placement, 64).first, sizes.shard_size)
        held = memory.held_as(getattr(trainer, "quantize", None) or self.quantize, self.precision)
        shards = Estimate(Memory(guessed=2 * 2 * sizes.shard_size * model.stored))
        return memory.inference(replace(weights, trained=0), rows * row, size, placement, held) + shards
