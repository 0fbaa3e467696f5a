"""Finds concepts in a caption by their names: an open counterpart of UMLS F1."""

import re
from collections.abc import Hashable, Iterable

_WORD = re.compile(r"[^\W_]+")
# What UMLS adds to a name, and no caption says.
_QUALIFIERS = re.compile(r"\s*\([^()]*\)$|, nos$|^structure of (the )?|^entire | structure$")


def _stems(text: str) -> tuple[str, ...]:
    return tuple(map(_singular, _WORD.findall(text.lower())))


def _singular(word: str) -> str:
    if len(word) > 4 and word.endswith(("ies", "sses")):
        return f"{word[:-3]}y" if word.endswith("ies") else word[:-2]
    return word[:-1] if len(word) > 3 and word[-1] == "s" and word[-2] not in "isu" else word


class NameFinder:
    """Reads left to right, taking the longest name at each word. Concepts that share a name count as one."""

    def __init__(self, names: Iterable[str]) -> None:
        self.phrases = {_stems(_QUALIFIERS.sub("", name.lower())) for name in names} - {()}
        self.longest: dict[str, int] = {}
        for phrase in self.phrases:
            self.longest[phrase[0]] = max(len(phrase), self.longest.get(phrase[0], 0))

    def __call__(self, text: str) -> frozenset[Hashable]:
        words, found, start = _stems(text), [], 0
        while start < len(words):
            spans = (words[start : start + size] for size in range(self.longest.get(words[start], 0), 0, -1))
            if phrase := next((span for span in spans if span in self.phrases), ()):
                found.append(phrase)
            start += len(phrase) or 1
        return frozenset(found)
