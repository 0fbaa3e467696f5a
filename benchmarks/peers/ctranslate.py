"""The peer of `decode` on CPUs: CTranslate2, which takes tokens and not embeddings."""

from pathlib import Path
from typing import Any

import ctranslate2

from raycap.decoding.settings import Decoding

_TYPES = {"fp32": "float32", "int8": "int8"}


def convert(model: str, folder: Path) -> None:
    ctranslate2.converters.TransformersConverter(model).convert(str(folder))


class Translator:
    def __init__(self, folder: Path, tokenizer: Any, precision: str, threads: int) -> None:
        self.tokenizer = tokenizer
        self.engine = ctranslate2.Translator(
            str(folder), compute_type=_TYPES[precision], intra_threads=threads
        )

    def __call__(self, inputs: list[list[int]], settings: Decoding) -> list[list[int]]:
        """It always stops early, and applies a repetition penalty before the softmax and not after it."""
        found = self.engine.translate_batch(
            [self.tokenizer.convert_ids_to_tokens(each) for each in inputs],
            beam_size=settings.beams,
            min_decoding_length=settings.min_tokens,
            max_decoding_length=settings.max_tokens,
            repetition_penalty=settings.repetition_penalty,
            no_repeat_ngram_size=settings.no_repeat_ngram,
            return_end_token=True,
        )
        return [self.tokenizer.convert_tokens_to_ids(each.hypotheses[0]) for each in found]
