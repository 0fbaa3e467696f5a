"""What counts as a word."""

import re

_WORD = re.compile(r"[^\W_]+")
_STOP_WORDS = frozenset(
    _WORD.findall(
        "a an the this that these those it its he she his her they their there which who "
        "and or but as than then also both not no of in on at to from by for with into "
        "is are was were be been being has have had can may s"
    )
)


def words_of(text: str) -> list[str]:
    return [word for word in _WORD.findall(text.lower()) if word not in _STOP_WORDS]


def between_breaks(text: str) -> list[str]:
    """Its runs of letters. The first or the last is empty where it begins or ends with a space or a mark."""
    return re.split(r"[\W_]+", text.lower())
