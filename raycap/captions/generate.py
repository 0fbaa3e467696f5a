"""Captions for a batch of images."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from raycap.captions.protocol import Captioner, Reading, Unthinking
from raycap.chat.loading import text_of
from raycap.decoding.beam import Guide
from raycap.decoding.rescoring import Rescorer, Rescoring
from raycap.decoding.search import search
from raycap.decoding.settings import Decoding
from raycap.decoding.stepper import Hypothesis
from raycap.records import Candidate
from raycap.thoughts import only_thoughts


class Caption(NamedTuple):
    text: Candidate
    tokens: list[int]


def write_captions(
    model: Captioner,
    images: Tensor,
    prompts: Sequence[str],
    settings: Decoding,
    keys: Sequence[int],
    rescore: Rescorer | Guide | None = None,
) -> list[list[Caption]]:
    """`settings.candidates` captions for each image. `keys` seed each image's samples.

    At each step, `rescore` gets the candidates' `rows`, `tokens` and `scores`, and returns a score for each.
    Those choose the beams at that step only, and each beam keeps its own log-probability.
    """
    guide = rescore if rescore is None or isinstance(rescore, Guide) else Rescoring(rescore)
    return captions_from(model, read_images(model, images, prompts), settings, keys, guide)


def read_images(model: Captioner, images: Tensor, prompts: Sequence[str]) -> Reading:
    tokenized = {name: each.to(images.device) for name, each in model.tokenized(images, prompts).items()}
    return model.skim(images, **tokenized)


def _moved(reading: Reading, where: Any) -> Reading:
    return type(reading)(*(part if part is None else part.to(where) for part in reading))


class Readings:
    """Reads batches, and keeps up to `room` bytes of them on the host for when they are decoded again."""

    def __init__(self, model: Captioner, room: int) -> None:
        self.model, self.room = model, room
        self.kept: dict[tuple[str, ...], Reading] = {}

    def of(self, ids: Sequence[str], images: Callable[[], Tensor], prompts: Sequence[str]) -> Reading:
        if (known := self.kept.get(key := (*ids, *prompts))) is not None:
            return _moved(known, next(self.model.parameters()).device)
        reading = read_images(self.model, images(), prompts)
        if (size := sum(part.nbytes for part in reading if part is not None)) <= self.room:
            self.kept[key] = _moved(reading, "cpu")
            self.room -= size
        return reading


def captions_from(
    model: Captioner,
    reading: Reading,
    settings: Decoding,
    keys: Sequence[int],
    guide: Guide | None = None,
) -> list[list[Caption]]:
    return captions_of(model, search(model.stepper(reading), settings, keys, guide), settings)


def captions_of(model: Captioner, found: list[list[Hypothesis]], settings: Decoding) -> list[list[Caption]]:
    def caption(tokens: list[int], score: float) -> Caption:
        is_cut = len(tokens) >= settings.max_tokens and tokens[-1] not in model.text.ends
        return Caption(Candidate(model.text.caption(tokens), score, is_cut), tokens)

    return [[caption(*each) for each in row] for row in found]


def asked_again(model: Captioner, prompts: Sequence[str], written: list[list[Caption]]) -> dict[int, str]:
    """For each image whose best caption is all thought, the prompt that has the model answer at once."""
    text, blank = model.text, {row: each[0] for row, each in enumerate(written) if each and not each[0].text}
    found = {
        row: only_thoughts(text_of(text.tokenizer, each.tokens, text.ends)) for row, each in blank.items()
    }
    return {row: Unthinking.of(prompts[row], marks) for row, marks in found.items() if marks}


def generate_options(settings: Decoding) -> dict[str, Any]:
    """The same settings under transformers' names."""
    options: dict[str, Any] = {
        "min_new_tokens": settings.min_tokens,
        "max_new_tokens": settings.max_tokens,
        "repetition_penalty": settings.repetition_penalty,
        "no_repeat_ngram_size": settings.no_repeat_ngram,
        "num_return_sequences": settings.candidates,
        "do_sample": settings.sample,
        "num_beams": 1 if settings.sample else settings.beams,
    }
    if settings.sample:
        options |= {"temperature": settings.temperature, "top_k": settings.top_k, "top_p": settings.top_p}
    elif settings.beams > 1:
        options["length_penalty"] = settings.length_penalty
        options["early_stopping"] = settings.early_stopping
    return options
