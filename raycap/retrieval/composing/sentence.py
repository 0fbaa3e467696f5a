"""Joins phrases into the sentence with the best expected ROUGE-1."""

from collections.abc import Iterable, Mapping, Sequence
from heapq import nlargest
from typing import NamedTuple

from raycap.metrics.rouge import Occurrence, occurrences_of
from raycap.retrieval.composing.phrases import SLOTS, Phrase, phrases_of

USUAL_WORDS = 18
"""The length of caption for which a word's worth is learnt."""

_NEEDED = ("view", "verb", "finding")
_MAY_REPEAT = frozenset({"the", "of", "a", "an"})
_SIDES = frozenset({"left", "right"})
# The length of a gold caption, as it weighs in ROUGE-1: longer ones hold more of the words.
_GOLD_WORDS = 25
_SHORTLIST, _BEAMS = 12, 12

Worths = Mapping[Occurrence, float]
"""What a word, or its nth occurrence, is expected to add to the ROUGE-1 of a caption of the usual length."""


def worths_in(caption: str) -> dict[Occurrence, float]:
    """The worths for an image whose caption is known, from which those of other images are learnt."""
    words = occurrences_of(caption)
    return dict.fromkeys(words, 2 / (USUAL_WORDS + len(words)))


class _Draft(NamedTuple):
    worth: float = 0.0
    words: tuple[str, ...] = ()
    texts: tuple[str, ...] = ()

    def takes(self, phrase: Phrase) -> bool:
        """A sentence says nothing twice, and keeps to one side of the body."""
        own = set(phrase.words) - _MAY_REPEAT
        return own.isdisjoint(self.words) and (_SIDES.isdisjoint(own) or _SIDES.isdisjoint(self.words))

    def plus(self, phrase: Phrase, worths: Worths) -> "_Draft":
        worth, words = self.worth, self.words
        for word in phrase.words:
            worth += worths.get((word, words.count(word) + 1) if word in words else word, 0)
            words += (word,)
        return _Draft(worth, words, (*self.texts, phrase.text))

    def expected(self) -> float:
        return self.worth * (USUAL_WORDS + _GOLD_WORDS) / (len(self.words) + _GOLD_WORDS)


def compose(captions: Sequence[str], worths: Worths, count: int = 1) -> list[str]:
    """Sentences from these captions' phrases, best first. If they give none, the best of them whole."""
    # What one more word costs a finished sentence, by making it longer.
    price = sum(nlargest(USUAL_WORDS, worths.values())) * 0.8 / (USUAL_WORDS + _GOLD_WORDS)

    def net(draft: _Draft) -> float:
        return draft.worth - price * len(draft.words)

    phrases = dict.fromkeys(phrase for caption in captions for phrase in phrases_of(caption))
    drafts = [_Draft()]
    for slot in SLOTS:
        own = (phrase for phrase in phrases if phrase.slot == slot)
        shortlist = nlargest(_SHORTLIST, own, key=lambda phrase: net(_Draft().plus(phrase, worths)))
        longer = [
            draft.plus(phrase, worths) for draft in drafts for phrase in shortlist if draft.takes(phrase)
        ]
        drafts = nlargest(max(_BEAMS, count), longer + drafts * (slot not in _NEEDED), key=net)
    sentences = [" ".join(draft.texts) for draft in nlargest(count, drafts, key=_Draft.expected)]
    return [f"{text[0].upper()}{text[1:]}." for text in sentences] or _whole(captions, worths, count)


def _whole(captions: Iterable[str], worths: Worths, count: int) -> list[str]:
    def expected(caption: str) -> float:
        words = sorted(occurrences_of(caption), key=str)
        return sum(worths.get(word, 0) for word in words) / (len(words) + _GOLD_WORDS)

    return nlargest(count, dict.fromkeys(captions), key=expected)
