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
    names = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if len(token.content.strip()) > 1 and (token.special or token.content[0] in "<[")
    ]
    starts = re.compile(f"(?={'|'.join(map(re.escape, names)) or '(?!)'}).", re.DOTALL)
    return partial(starts.sub, r"\g<0> ")


def plain_for_any(text: str) -> str:
    """For a server, whose tokenizer is not known: whatever has the usual shape of a control token."""
    return _USUAL.sub(r"\g<0> ", text)
