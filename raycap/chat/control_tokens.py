"""Keeps a user's text from being read as a model's control tokens.

A chat template and a processor mix their own tokens with the text before it is tokenised, so the
tokenizer cannot tell them apart. A space after the first character does: `<image>` becomes `< image>`.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

_USUAL = re.compile(r"<(?=/?[^\s<>]{1,40}>)|\[(?=/?(?:INST|IMG)\])")


def plain_for(tokenizer: Any) -> Callable[[str], str]:
    names = {
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if len(token.content.strip()) > 1 and (token.special or token.content[0] in "<[")
    }
    # Gemma has 6,000 of them, and one pattern for all would try each at every character.
    starts = re.compile("|".join(sorted({re.escape(name[0]) for name in names})) or "(?!)")
    return partial(starts.sub, partial(_spaced, names, {len(name) for name in names}))


def _spaced(names: set[str], lengths: set[int], first: re.Match[str]) -> str:
    text, start = first.string, first.start()
    return first[0] + " " * any(text[start : start + length] in names for length in lengths)


def plain_for_any(text: str) -> str:
    """For a server, whose tokenizer is not known: whatever has the usual shape of a control token."""
    return _USUAL.sub(r"\g<0> ", text)
