"""Chat with a transformers model in this process, decoded by raycap's own search."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from raycap.chat.control_tokens import plain_for
from raycap.chat.loading import end_tokens, text_of
from raycap.chat.messages import THINKING, Failure, GuideFor, Reply, Request, reply_of
from raycap.chat.pictures import picture
from raycap.chat.templates import ASKED, conversation
from raycap.decoding.decoder_only.attention import VISION_MODELS
from raycap.decoding.generators import decode
from raycap.decoding.settings import Decoding
from raycap.errors import InputError
from raycap.models.devices import Device
from raycap.models.loading import require_template
from raycap.records import Candidate
from raycap.thoughts import Marks, left_open, only_thoughts, skipping


class LocalChat:
    def __init__(
        self,
        model: Any,
        processor: Any,
        device: Device,
        split_images: bool = False,
        image_size: int | None = None,
    ) -> None:
        self.model, self.processor, self.device, self.image_size = model, processor, device, image_size
        self.sees = hasattr(processor, "image_processor")
        self.tokenizer = processor.tokenizer if self.sees else processor
        self.tokenizer.padding_side = "right" if model.config.is_encoder_decoder else "left"
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
        self.plain, self.ends = plain_for(self.tokenizer), end_tokens(model, self.tokenizer)
        self.positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        opened = left_open(self._conversation(Request(ASKED)))
        self.opening = opened.opening if opened else ""
        """The start of a thought, if the template has written it for the model."""
        if self.sees:
            _limit_images(processor.image_processor, split_images, image_size)

    def ask(
        self,
        requests: Sequence[Request],
        settings: Decoding,
        keys: Sequence[int],
        guide: GuideFor | None = None,
    ) -> list[Reply]:
        def written(places: list[int], inputs: dict[str, Tensor], opening: str) -> dict[int, list[str]]:
            seeds, guiding = [keys[place] for place in places], guide(places) if guide else None
            with torch.no_grad():
                found = decode(self.model, inputs, settings, seeds, self.ends, guiding)
            rows = ([self._text(each.tokens, settings, opening) for each in row] for row in found)
            return dict(zip(places, rows, strict=True))

        # Processors differ in how they pad a batch whose rows have unlike numbers of images.
        groups = defaultdict(list)
        for place, request in enumerate(requests):
            groups[len(request.images)].append(place)
        replies: dict[int, Reply] = {}
        for places in groups.values():
            inputs = self.encode([requests[place] for place in places])
            lengths = inputs["attention_mask"].sum(1).tolist()
            for place, length in zip(places, lengths, strict=True):
                if failure := self._too_long(length, settings):
                    replies[place] = failure
            if not (fitting := [place for place in places if place not in replies]):
                continue
            if fitting != places:
                inputs = self.encode([requests[place] for place in fitting])
            texts = written(fitting, inputs, self.opening)
            # A model that used up its tokens in thinking is asked again, with its thought over.
            thinking = {place: marks for place, row in texts.items() if (marks := _unanswered(row))}
            if thinking:
                inputs = self.encode([requests[place] for place in thinking], next(iter(thinking.values())))
                texts |= written(list(thinking), inputs, "")
            replies |= {
                place: THINKING if _unanswered(row) else reply_of(row) for place, row in texts.items()
            }
        return [replies[place] for place in range(len(requests))]

    def _text(self, tokens: list[int], settings: Decoding, opening: str) -> str:
        is_cut = len(tokens) >= settings.max_tokens and tokens[-1] not in self.ends
        return Candidate(opening + text_of(self.tokenizer, tokens, self.ends), is_cut=is_cut)

    def encode(self, requests: Sequence[Request], skipped: Marks | None = None) -> dict[str, Tensor]:
        """The model's inputs, on its device. With `skipped`, an empty thought in those marks ends each."""
        texts = [self._conversation(request) for request in requests]
        texts = [text + skipping(text, skipped) for text in texts] if skipped else texts
        options: dict[str, Any] = {"padding": True, "return_tensors": "pt"}
        if self.processor.chat_template:
            # A tokenizer's template holds every special token. A processor's may leave the first one out.
            start = self.tokenizer.bos_token
            options["add_special_tokens"] = self.sees and not (start and texts[0].startswith(start))
        if any(request.images for request in requests):
            if not self.sees:
                raise InputError(
                    f"{self.model.name_or_path} reads only text. Give the step no images, or name an "
                    "image-text model."
                )
            if self.model.config.model_type in VISION_MODELS:  # Only their template says where an image goes.
                require_template(self.processor, self.model.name_or_path)
            options["images"] = [[picture(each, self.image_size) for each in row.images] for row in requests]
        inputs = self.processor(text=texts, **options)
        if not self.sees:
            inputs.pop("token_type_ids", None)
        return {
            name: each.to(self.device.where, self.device.dtype if each.is_floating_point() else None)
            for name, each in inputs.items()
        }

    def _conversation(self, request: Request) -> str:
        text = self.plain(request.prompt)
        has_template = self.processor.chat_template
        return conversation(self.processor, text, len(request.images)) if has_template else text

    def _too_long(self, length: int, settings: Decoding) -> Failure | None:
        if self.positions is None:
            return None
        room = self.positions - (0 if self.model.config.is_encoder_decoder else settings.max_tokens)
        return Failure(f"the prompt has over {max(room, 0):,} tokens") if length > room else None


def _unanswered(candidates: Sequence[str]) -> Marks | None:
    found = list(map(only_thoughts, candidates))
    return found[0] if found and all(found) else None


def _limit_images(images: Any, split: bool, longest: int | None) -> None:
    """The Idefics family enlarges an image and cuts it into tiles: 17 for SmolVLM, however small it was."""
    if not hasattr(images, "do_image_splitting"):
        return
    images.do_image_splitting = split
    for edge in ("shortest_edge", "longest_edge"):
        if longest and images.size.get(edge):
            images.size[edge] = min(images.size[edge], longest)
