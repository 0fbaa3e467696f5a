"""Which concepts and which words a step gets wrong, each with the images on which it does."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import permutations
from typing import NamedTuple

from raycap.corpus.columnar.unknown import unknown_in

_WORDS_LISTED = 100
_WORD = re.compile(r"[^\W_]+")
# Denials such as "no" and "without" are not among them: to miss one turns a finding around.
_FILLERS = frozenset(
    re.findall(r"\w+", "a an and are as at be by for from in is it its of on the to was were")
)
_RIVALS = [
    pair
    for group in (
        ("left", "right", "bilateral"),
        ("upper", "middle", "lower"),
        ("anterior", "posterior"),
        ("superior", "inferior"),
        ("proximal", "distal"),
        ("medial", "lateral"),
        ("axial", "coronal", "sagittal"),
    )
    for pair in permutations(group, 2)
]


class Tally(NamedTuple):
    """One concept's images, by what became of it."""

    found: list[str]
    missed: list[str]
    false: list[str]

    @property
    def support(self) -> int:
        return len(self.found) + len(self.missed)

    @property
    def errors(self) -> int:
        return len(self.missed) + len(self.false)

    @property
    def precision(self) -> float | None:
        return _share(len(self.found), len(self.found) + len(self.false))

    @property
    def recall(self) -> float | None:
        return _share(len(self.found), self.support)

    @property
    def f1(self) -> float | None:
        return _share(2 * len(self.found), 2 * len(self.found) + self.errors)


def _share(part: int, whole: int) -> float | None:
    return part / whole if whole else None


def concept_tallies(
    gold: Mapping[str, Collection[str]], predicted: Mapping[str, Collection[str]]
) -> dict[str, Tally]:
    """Every concept that is in the gold or is predicted, with the most errors first."""
    tallies = defaultdict[str, Tally](lambda: Tally([], [], []))
    for key, labels in gold.items():
        true, own = set(labels), set(predicted[key])
        for label in true:
            (tallies[label].found if label in own else tallies[label].missed).append(key)
        for label in own - true - unknown_in(labels):
            tallies[label].false.append(key)
    return dict(sorted(tallies.items(), key=lambda each: (-each[1].errors, -each[1].support, each[0])))


Listed = list[tuple[tuple[str, ...], list[str]]]
"""A word or a pair of words, with its images. The commonest come first."""


class WordMistakes(NamedTuple):
    swapped: Listed
    """The gold's word, and the one that was written for it."""
    missed: Listed
    added: Listed
    differing: int
    """How many captions have other words than their gold."""


def word_mistakes(gold: Mapping[str, str], predicted: Mapping[str, str]) -> WordMistakes:
    """A word counts once for each caption."""
    swapped, missed, added = (defaultdict[tuple[str, ...], list[str]](list) for _ in range(3))
    differing = 0
    for key, caption in gold.items():
        true, own = _WORD.findall(caption.lower()), _WORD.findall(predicted[key].lower())
        if true == own:
            continue
        differing += 1
        lost, new = set(true).difference(own, _FILLERS), set(own).difference(true, _FILLERS)
        for word in lost:
            missed[word,].append(key)
        for word in new:
            added[word,].append(key)
        for pair in {*_in_place(true, own), *((a, b) for a, b in _RIVALS if a in lost and b in new)}:
            swapped[pair].append(key)
    return WordMistakes(_commonest(swapped), _commonest(missed), _commonest(added), differing)


def _in_place(true: Sequence[str], own: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Words that stand between the same two neighbours, where each caption has those only once."""
    theirs = _by_neighbours(own)
    for around, word in _by_neighbours(true).items():
        other = theirs.get(around)
        if word and other and word != other and set(around) - _FILLERS - {""}:
            yield word, other


def _by_neighbours(words: Sequence[str]) -> dict[tuple[str, str], str | None]:
    found: dict[tuple[str, str], str | None] = {}
    for before, word, after in zip(["", *words], words, [*words[1:], ""], strict=False):
        found[before, after] = None if (before, after) in found or word in _FILLERS else word
    return found


def _commonest(images: Mapping[tuple[str, ...], list[str]]) -> Listed:
    return sorted(images.items(), key=lambda each: (-len(each[1]), each[0]))[:_WORDS_LISTED]
