"""Finds concepts in a caption by their names: an open counterpart of UMLS F1."""

import re
from collections.abc import Hashable, Iterable, Iterator

WORD = re.compile(r"[^\W_]+")
# What UMLS adds to a name, and no caption says.
_QUALIFIERS = re.compile(r"\s*\([^()]*\)$|, nos$|^(bone )?structure of (the )?|^entire | structure$")

Phrase = tuple[str, ...]


def _stem(word: str) -> str:
    word = word.lower()
    if len(word) > 4 and word.endswith(("ies", "sses")):
        return f"{word[:-3]}y" if word.endswith("ies") else word[:-2]
    return word[:-1] if len(word) > 3 and word[-1] == "s" and word[-2] not in "isu" else word


def phrases_of(name: str) -> list[Phrase]:
    """How a caption says a name, and then how UMLS does: "acute pancreatitis", "Pancreatitis, Acute"."""
    plain = _QUALIFIERS.sub("", name.lower())
    wordings = (" ".join(reversed(plain.split(", "))), plain)
    return [phrase for wording in wordings if (phrase := tuple(map(_stem, WORD.findall(wording))))]


class NameFinder:
    """Reads left to right, taking the longest name at each word. Concepts that share a name count as one."""

    def __init__(self, names: Iterable[str]) -> None:
        self.phrases = {phrase: own[0] for own in map(phrases_of, sorted(names)) for phrase in own}
        self.longest: dict[str, int] = {}
        for phrase in self.phrases:
            self.longest[phrase[0]] = max(len(phrase), self.longest.get(phrase[0], 0))

    def mentions(self, text: str, first: int, last: int) -> Iterator[tuple[Phrase, int, int]]:
        """Each name between these places, as its first phrase, with where it starts and ends."""
        words, start = list(WORD.finditer(text, first, last)), 0
        stems = tuple(_stem(word[0]) for word in words)
        while start < len(words):
            spans = (stems[start : start + size] for size in range(self.longest.get(stems[start], 0), 0, -1))
            if phrase := next((span for span in spans if span in self.phrases), ()):
                yield self.phrases[phrase], words[start].start(), words[start + len(phrase) - 1].end()
            start += len(phrase) or 1

    def __call__(self, text: str) -> frozenset[Hashable]:
        return frozenset(name for name, _, _ in self.mentions(text, 0, len(text)))
