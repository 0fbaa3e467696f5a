"""InstructBLIP from its vision tokens on: Q-Former, projection and language model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import InstructBlipForConditionalGeneration, InstructBlipProcessor
from transformers.activations import NewGELUActivation

from raycap.captions import protocol
from raycap.captions.instructblip import t5_training_pass
from raycap.captions.instructblip.recipes import apply_recipe
from raycap.captions.instructblip.text import Text
from raycap.captions.protocol import IGNORED
from raycap.captions.settings import Lora, Recipe
from raycap.decoding.generators import stepper_for
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import Stepper
from raycap.decoding.t5_layers import encode, padding_of
from raycap.errors import InputError
from raycap.models.configs import transformers_config
from raycap.models.loading import load_processor, whole_model
from raycap.models.padding import rounded_places, widened
from raycap.models.views import used_slots
from raycap.pretrained import Source

_LABELS_STEP, _PROMPT_STEP = 32, 8


class Reading(NamedTuple):
    """All that the decoder needs of an image and its prompt: the encoder's output, or else the prefix."""

    states: Tensor
    mask: Tensor


def instructblip_config(source: Source) -> Any:
    config = transformers_config(source)
    if config.model_type != "instructblip":
        raise InputError(f"{source.name} is a {config.model_type} model, not InstructBLIP. Try `use: vlm`.")
    return config


def _whole(source: Source, dtype: torch.dtype | None) -> tuple[Any, Any]:
    instructblip_config(source)
    processor = load_processor(source, InstructBlipProcessor)
    model = whole_model(InstructBlipForConditionalGeneration, source, apart=True, dtype=dtype or "auto")
    return model, processor


class Captioner(protocol.Captioner):
    """Holds transformers' own modules under their own names."""

    text: Text

    def __init__(self, instructblip: Any, text: Text, tower: nn.Module | None = None) -> None:
        super().__init__()
        self.query_tokens = instructblip.query_tokens
        self.qformer = instructblip.qformer
        self.language_projection = instructblip.language_projection
        self.language_model = instructblip.language_model
        self.text, self.tower = text, tower
        if self.has_encoder:
            self.start = self.language_model.generation_config.decoder_start_token_id
        for module in self.language_model.modules():
            # The same function in one kernel, where transformers spells it out in eight.
            if isinstance(getattr(module, "act", None), NewGELUActivation):
                module.act = nn.GELU("tanh")

    @classmethod
    def load(cls, source: Source, dtype: torch.dtype | None, tower: nn.Module | None = None) -> "Captioner":
        """With no `dtype`, the weights keep the checkpoint's own, and so stay mapped from its files."""
        model, processor = _whole(source, dtype)
        return cls(model, Text(processor.tokenizer, processor.qformer_tokenizer, model.config), tower)

    def published(self, source: Source) -> tuple[Any, Any]:
        return _whole(source, None)

    def apply_recipe(self, recipe: Recipe, lora: Lora) -> None:
        apply_recipe(self, recipe, lora)

    @property
    def has_encoder(self) -> bool:
        return bool(self.language_model.config.is_encoder_decoder)

    def fuse(self) -> None:
        if self.language_model.config.model_type == "t5":
            t5_training_pass.fuse(self.language_model)

    def fixed(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        if self.language_model.config.model_type != "t5":
            return batch
        labels = widened(batch["labels"], _LABELS_STEP, IGNORED)
        prompts = {name: widened(batch[name], _PROMPT_STEP) for name in ("prompt", "prompt_mask")}
        for name in ("qformer_prompt", "qformer_mask"):
            prompts[name] = widened(batch[name], _PROMPT_STEP)[:, : self.text.qformer_limit]
        return batch | prompts | {"labels": labels, "places": rounded_places(labels != IGNORED)}

    def forward(
        self,
        images: Tensor,
        labels: Tensor,
        *,
        drawn_by: Decoding | None = None,
        places: Tensor | None = None,
        **prompts: Tensor,
    ) -> Tensor:
        if places is None:
            return super().forward(images, labels, drawn_by=drawn_by, **prompts)
        logits = self.logits(self.read(images, **prompts), labels, places)
        return self.losses_of(logits, labels, drawn_by, places)

    def checkpoint_activations(self) -> None:
        super().checkpoint_activations()
        self.qformer.gradient_checkpointing_enable({"use_reentrant": False})

    def tokenized(self, images: Tensor, prompts: Sequence[str]) -> dict[str, Tensor]:
        return self.text.prompts(prompts)

    def prefix(
        self,
        images: Tensor,
        prompt: Tensor,
        prompt_mask: Tensor,
        qformer_prompt: Tensor,
        qformer_mask: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """What the language model reads: the image's queries, then the prompt. Returns it with its mask."""
        tokens = images if self.tower is None else self.tower.eval()(images)
        embedded = self.language_model.get_input_embeddings()(prompt)
        seen = None
        if tokens.ndim == 4:
            # The queries attend to the tokens of all of a study's images at once.
            seen = padding_of(used_slots(tokens).repeat_interleave(tokens.shape[2], 1), embedded)
            tokens = tokens.flatten(1, 2)
        queries = self.query_tokens.expand(len(tokens), -1, -1)
        count = queries.shape[1]
        # Given a plain mask, transformers would wait for the GPU to say whether it hides anything.
        answers = self.qformer(
            input_ids=qformer_prompt,
            attention_mask=padding_of(functional.pad(qformer_mask, (count, 0), value=1), embedded),
            query_embeds=queries,
            encoder_hidden_states=tokens.to(embedded.dtype),
            encoder_attention_mask=seen,
        ).last_hidden_state[:, :count]
        prefix = torch.cat([self.language_projection(answers), embedded], 1)
        mask = functional.pad(prompt_mask, (count, 0), value=1)
        if self.has_encoder:
            return prefix, mask
        # A decoder-only model continues from the last position, so its padding goes in front.
        order = mask.argsort(dim=1, stable=True)
        return prefix.take_along_dim(order[..., None], 1), mask.gather(1, order)

    def read(self, images: Tensor, **prompts: Tensor) -> Reading:
        prefix, mask = self.prefix(images, **prompts)
        if self.has_encoder:
            encoder = self.language_model.get_encoder()
            states = encoder(inputs_embeds=prefix, attention_mask=padding_of(mask, prefix)).last_hidden_state
            return Reading(states, mask)
        return Reading(prefix, mask)

    @torch.no_grad()
    def skim(self, images: Tensor, **prompts: Tensor) -> Reading:
        if self.language_model.config.model_type != "t5":
            return self.read(images, **prompts)
        prefix, mask = self.prefix(images, **prompts)
        return Reading(encode(self.language_model, prefix, mask), mask)

    def stepper(self, reading: Reading) -> Stepper:
        states = (
            {"encoder_outputs": (reading.states,)} if self.has_encoder else {"inputs_embeds": reading.states}
        )
        return stepper_for(self.language_model, states | {"attention_mask": reading.mask}, self.text.ends)

    def logits(self, reading: Reading, labels: Tensor, places: Tensor | None = None) -> Tensor:
        model, real = self.language_model, labels != IGNORED
        if model.config.model_type == "t5":
            hidden = t5_training_pass.decoder_states(model, *reading, labels, real, places)
        else:
            if (each := len(labels) // len(reading.states)) > 1:
                reading = Reading(*(part.repeat_interleave(each, 0) for part in reading))
            # The vocabulary projection is the largest layer, so padding is dropped before it.
            hidden = self._label_states(*reading, labels)[real]
        if getattr(model.config, "scale_decoder_outputs", False):
            hidden = hidden * model.config.hidden_size**-0.5
        return model.get_output_embeddings()(hidden)

    def _label_states(self, states: Tensor, mask: Tensor, labels: Tensor) -> Tensor:
        model = self.language_model
        if self.has_encoder:
            return model.get_decoder()(
                input_ids=model.prepare_decoder_input_ids_from_labels(labels),
                encoder_hidden_states=states,
                encoder_attention_mask=mask,
                use_cache=False,
            ).last_hidden_state
        written = model.get_input_embeddings()(labels[:, :-1].clamp(min=0))
        mask = functional.pad(mask, (0, written.shape[1]), value=1)
        return model.get_decoder()(
            inputs_embeds=torch.cat([states, written], 1),
            attention_mask=mask,
            position_ids=(mask.cumsum(1) - 1).clamp(min=0),
            use_cache=False,
        ).last_hidden_state[:, states.shape[1] - 1 :]
