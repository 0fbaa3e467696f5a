"""Finds the stored results in which an earlier raycap took a reasoning model's thoughts for captions."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from raycap.errors import InputError
from raycap.pretrained import Source
from raycap.steps.captions.vlm import Vlm
from raycap.steps.core.corrections import Correction, Stored
from raycap.store.checksums import Damaged
from raycap.store.shards import shards_among
from raycap.thoughts import ANY_MARK, left_open

# Where the marks are special tokens, decoding dropped them and left the word that follows Gemma's.
_SIGN = re.compile(rf"{ANY_MARK}|\Athought ")


def _holds_thoughts(stored: Stored) -> bool:
    for shard in shards_among(stored.result, (stored.result.record() or {}).get("files", ())):
        with suppress(Damaged):
            if any(_SIGN.search(text) for row in shard.read().values for text in row):
                return True
    return False


def _template(source: Source | None, ask: Callable[[Any], object]) -> bool:
    from raycap.chat.loading import chat_processor

    with suppress(InputError, ImportError):
        return bool(source and (processor := chat_processor(source)).chat_template and ask(processor))
    return False


def _began_in_a_thought(stored: Stored) -> bool:
    """A thought that was cut off then had no mark at all."""
    if stored.node.step.endpoint:
        return False
    from raycap.chat.templates import conversation

    return _template(stored.node.models.get("model"), lambda processor: left_open(conversation(processor)))


def _captioner_thinks(stored: Stored) -> bool:
    bases = [base for tokens in stored.node.inputs.get("features", ()) for base in tokens.inputs["model"]]
    if not bases or not isinstance(bases[0].step, Vlm):
        return False
    from raycap.chat.templates import thought_before_answers

    return _template(bases[0].models.get("model"), thought_before_answers)


_NAME, _WHY = "thoughts", "an earlier raycap could leave a reasoning model's thoughts in its captions"
THOUGHTS_IN_CAPTIONS = Correction(_NAME, "rows", _WHY, _holds_thoughts)
THOUGHTS_IN_REPLIES = Correction(
    _NAME, "rows", _WHY, lambda stored: _holds_thoughts(stored) or _began_in_a_thought(stored)
)


def thinking_template(part: Literal["fit", "rows"]) -> Correction:
    """For a step that trains or runs a captioner."""
    why = "an earlier raycap took the thought in its model's chat template for a part of the caption"
    return Correction("thinking-template", part, why, _captioner_thinks)
