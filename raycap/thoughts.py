"""How reasoning models mark their thoughts, which are never part of a caption."""

import re
from typing import NamedTuple


class Marks(NamedTuple):
    opener: str
    closer: str
    after_opener: str = ""
    ending: str = "{}"
    """The closer, with the white space that the model writes around it."""

    @property
    def opening(self) -> str:
        return self.opener + self.after_opener

    @property
    def closing(self) -> str:
        return self.ending.format(self.closer)


MARKS = (
    Marks("<think>", "</think>", "\n", "\n{}\n\n"),  # Qwen and DeepSeek
    Marks("<unused94>", "<unused95>", "thought\n"),  # MedGemma
    Marks("<|channel>", "<channel|>", "thought\n"),  # Gemma 4
    Marks("[THINK]", "[/THINK]"),  # Magistral
)
_OPENERS = "|".join(re.escape(each.opener) for each in MARKS)
_CLOSERS = "|".join(re.escape(each.closer) for each in MARKS)
ANY_MARK = f"{_OPENERS}|{_CLOSERS}"
"""A pattern, for Python and for Arrow."""
# A reply has no opener if its prompt ended with one, and no closer if it was cut off.
_THOUGHTS = re.compile(rf"\A.*(?:{_CLOSERS})|(?:{_OPENERS}).*", re.DOTALL)


def answer_in(text: str) -> str:
    """Without a reasoning model's thoughts, which may be all that it had room for."""
    return _THOUGHTS.sub("", text).strip()


def left_open(prompt: str) -> Marks | None:
    """The marks of the thought that a chat template has opened at the end of this prompt."""
    return next((each for each in MARKS if prompt.rstrip().endswith(each.opening.rstrip())), None)


def only_thoughts(reply: str) -> Marks | None:
    """The marks of a reply that holds a thought and no answer."""
    found = (each for each in MARKS if each.opener in reply or each.closer in reply)
    return None if answer_in(reply) else next(found, None)


def skipping(prompt: str, marks: Marks) -> str:
    """What makes a model answer this prompt at once: a thought that is empty, and over."""
    return ("" if left_open(prompt) else marks.opening) + marks.closing
