"""What a chat model is asked, and what comes back."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from raycap.decoding.settings import Decoding
from raycap.records import Candidate
from raycap.thoughts import answer_in

if TYPE_CHECKING:
    from raycap.decoding.beam import Guide


class Request(NamedTuple):
    prompt: str
    images: Sequence[np.ndarray] = ()
    """Each uint8 (H, W, 3). The model sees them before the prompt, in this order."""


class Failure(NamedTuple):
    reason: str


Reply = list[str] | Failure
"""Candidates, best first. None of them is empty."""

GuideFor = Callable[[Sequence[int]], "Guide | None"]
"""Takes the places of the requests that one search decodes, and gives that search's guide."""

EMPTY = Failure("the reply is empty")
THINKING = Failure("the reply is all thought and no answer. Raise max_tokens")


class Chat(Protocol):
    tokenizer: Any
    """None for an endpoint."""

    def ask(
        self,
        requests: Sequence[Request],
        settings: Decoding,
        keys: Sequence[int],
        guide: GuideFor | None = None,
    ) -> list[Reply]:
        """A reply for each request. `keys` seed each request's samples."""


def reworded(text: str, wording: str) -> str:
    """It keeps the mark of a text that was cut off."""
    return Candidate(wording, is_cut=True) if getattr(text, "is_cut", False) else wording


def reply_of(texts: Sequence[str]) -> Reply:
    return [reworded(text, answer) for text in texts if (answer := answer_in(text))] or EMPTY
