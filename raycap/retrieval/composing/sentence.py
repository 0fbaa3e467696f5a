"""Joins phrases into the sentence with the best expected ROUGE-1, among those that are plausible."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from heapq import nlargest
from itertools import chain, islice, pairwise
from math import log
from typing import NamedTuple

from raycap.metrics.overlap import REMEMBERED_TEXTS
from raycap.metrics.rouge import Occurrence, occurrences_of, words_of
from raycap.retrieval.composing.phrases import SLOTS, Phrase, phrases_of

USUAL_WORDS = 18
"""The length of caption for which a word's worth is learnt."""

_NEEDED = ("view", "verb", "finding")
_MAY_REPEAT = frozenset({"the", "of", "a", "an", "in"})
_SIDES = frozenset({"left", "right"})
# The length of a gold caption, as it weighs in ROUGE-1: longer ones hold more of the words.
_GOLD_WORDS = 25
_SHORTLIST, _BEAMS = 12, 12
# A word with less than the first worth, that of a chance of about 1 in 25, pays for being unlikely. Otherwise
# any noun would do to bring in another "of the".
_LIKELY, _UNHEARD_OF, _DOUBT = 2e-3, 1e-4, 1e-3
_WITNESSES = 2

Worths = Mapping[Occurrence, float]
"""What a word, or its nth occurrence, is expected to add to the ROUGE-1 of a caption of the usual length."""


def worths_in(caption: str) -> dict[Occurrence, float]:
    """The worths for an image whose caption is known, from which those of other images are learnt."""
    words = occurrences_of(caption)
    return dict.fromkeys(words, 2 / (USUAL_WORDS + len(words)))


class _Draft(NamedTuple):
    worth: float = 0.0
    words: tuple[str, ...] = ()
    phrases: tuple[Phrase, ...] = ()

    def takes(self, phrase: Phrase, pairs: Counter[tuple[str, str]]) -> bool:
        """A sentence says nothing twice, keeps to one side, and names its image as others have."""
        if phrase.slot in ("region", "organ") and not self.phrases[-1].takes_of:
            return False
        if phrase.slot in ("view", "form") and self.words:
            joint = self.words[-1], phrase.words[0]
            if pairs[joint] < _WITNESSES:
                return False
        own = set(phrase.words) - _MAY_REPEAT
        return own.isdisjoint(self.words) and (_SIDES.isdisjoint(own) or _SIDES.isdisjoint(self.words))

    def plus(self, phrase: Phrase, worths: Worths) -> "_Draft":
        worth, words = self.worth, self.words
        for word in phrase.words:
            if word in words:
                worth += worths.get((word, words.count(word) + 1), 0)
            elif (own := worths.get(word, 0)) < _LIKELY:
                worth += own + _DOUBT * log(max(own, _UNHEARD_OF) / _LIKELY)
            else:
                worth += own
            words += (word,)
        return _Draft(worth, words, (*self.phrases, phrase))

    def expected(self) -> float:
        return self.worth * (USUAL_WORDS + _GOLD_WORDS) / (len(self.words) + _GOLD_WORDS)


def compose(captions: Sequence[str], worths: Worths, count: int = 1) -> list[str]:
    """Sentences from these captions' phrases, best first. If they give none, the best of them whole."""
    # What one more word costs a finished sentence, by making it longer.
    price = sum(nlargest(USUAL_WORDS, worths.values())) * 0.8 / (USUAL_WORDS + _GOLD_WORDS)

    def net(draft: _Draft) -> float:
        return draft.worth - price * len(draft.words)

    phrases = dict.fromkeys(chain.from_iterable(map(phrases_of, captions)))
    pairs = Counter(chain.from_iterable(map(_pairs_in, captions)))
    drafts = [_Draft()]
    for slot in SLOTS:
        own = [phrase for phrase in phrases if phrase.slot == slot]
        usual = [phrase for phrase in own if _is_usual(phrase, pairs)] or own * (slot in _NEEDED)
        shortlist = nlargest(_SHORTLIST, usual, key=lambda phrase: net(_Draft().plus(phrase, worths)))
        longer = [
            draft.plus(phrase, worths)
            for draft in drafts
            for phrase in shortlist
            if draft.takes(phrase, pairs)
        ]
        drafts = nlargest(max(_BEAMS, 2 * count), longer + drafts * (slot not in _NEEDED), key=net)
    ranked = sorted(drafts, key=_Draft.expected, reverse=True)
    sentences = dict.fromkeys(" ".join(phrase.text for phrase in draft.phrases) for draft in ranked)
    return [f"{text[0].upper()}{text[1:]}." for text in islice(sentences, count)] or _whole(
        captions, worths, count
    )


@lru_cache(REMEMBERED_TEXTS)
def _pairs_in(caption: str) -> frozenset[tuple[str, str]]:
    return frozenset(pairwise(words_of(caption)))


def _is_usual(phrase: Phrase, pairs: Counter[tuple[str, str]]) -> bool:
    """Whether several captions have each of its pairs of words."""
    words = phrase.words[1:] if phrase.slot == "second finding" else phrase.words
    return all(pairs[pair] >= _WITNESSES for pair in pairwise(words))


def _whole(captions: Iterable[str], worths: Worths, count: int) -> list[str]:
    def expected(caption: str) -> float:
        words = sorted(occurrences_of(caption), key=str)
        return sum(worths.get(word, 0) for word in words) / (len(words) + _GOLD_WORDS)

    return nlargest(count, dict.fromkeys(captions), key=expected)
