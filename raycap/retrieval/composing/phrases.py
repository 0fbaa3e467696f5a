"""Cuts a caption into phrases that can be joined again, across captions, as a sentence.

Most radiology captions open in one way, which the slots follow. The cuts are made at English words.

    Axial CT | of the abdomen | with contrast | showing | a mass | in the liver | with ascites | (arrow)
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from raycap.metrics.overlap import REMEMBERED_TEXTS
from raycap.metrics.rouge import words_of

SLOTS = ("view", "region", "setting", "verb", "finding", "second finding", "place", "addition", "pointer")

_SENTENCE_END = re.compile(r"(?<=[a-z)]{2}[.;])\s+(?=[A-Z(])|(?<=[a-z]{3}\.)(?=[A-Z][a-z])")
_VERB = re.compile(
    r",? (show(?:s|ed|ing)|(?:demonstrat|illustrat)(?:es|ed|ing)|(?:reveal|depict)(?:s|ed|ing)) "
)
_IMAGE = re.compile(
    r"\b(?:image|imaging|scan|view|[a-z]*gra(?:ph|phy|m)|x-ray|ultrasound|CT|MRI)$", re.IGNORECASE
)
_BEFORE_THE_VERB = re.compile(r" (?=(?:in|at|on|with|after) )")
_NOUN_PHRASE = re.compile(r"((?:[a-z]+ )?)(an?|the) ([a-z -]+?)((?: of .*)?)")
_JOINING = frozenset(
    {"and", "or", "to", "from", "by", "for", "into", "between", "around", "over", "the", "a", "an"}
)
_AFTER_THE_VERB = re.compile(r",? (?=(?:in|at|on|within|with) )")
_POINTER = re.compile(r" ?\((?:[a-z]+ )?(?:arrow|arrowhead|asterisk)s?\)")
_PLAIN = re.compile(r"[A-Za-z][A-Za-z0-9 /-]*(?: \([A-Z]+\)[A-Za-z /-]*)?")
# A number that stands alone, or a reference, was true of one patient or one article only.
_PARTICULAR = re.compile(r"(?<![A-Za-z])\d|\b(?:fig|figure|case|same|our|his|her)\b", re.IGNORECASE)
_CLAUSE = re.compile(
    r"\b(?:which|that|is|was|are|were|be|has|had|have|it|there|can|also|show\w*|note)\b", re.IGNORECASE
)
_LOOSE_END = re.compile(
    r"\b(?:and|or|a|an|the|as|to|this|both|consistent|compatible|associated|along|[a-z]+ed)$"
)
_MOST_WORDS = 10


class Phrase(NamedTuple):
    slot: str
    text: str
    words: tuple[str, ...]
    """As ROUGE reads them."""


@lru_cache(REMEMBERED_TEXTS)
def phrases_of(caption: str) -> list[Phrase]:
    """Those of its first sentence that stand by themselves, and could be said of another image."""
    sentence = _SENTENCE_END.split(" ".join(caption.split()), 1)[0].rstrip(".; ")
    return [
        Phrase(slot, text, tuple(words_of(text)))
        for slot, whole in _cut(sentence)
        if slot in ("verb", "pointer") or _stands_alone(whole)
        for text in dict.fromkeys([whole, *_vaguer(whole)])
    ]


def _cut(sentence: str) -> Iterator[tuple[str, str]]:
    yield from (("pointer", found.strip()) for found in _POINTER.findall(sentence))
    opening, *said = _VERB.split(_POINTER.sub("", sentence), 1)
    subject, *settings = _BEFORE_THE_VERB.split(opening)
    view, *regions = subject.split(" of ")
    if said or _IMAGE.search(view):
        yield "view", view
        yield from (("region", f"of {text}") for text in regions[:1])
        yield from (("setting", text) for text in settings)
    if said:
        finding, *after = _AFTER_THE_VERB.split(said[1])
        yield from (("verb", said[0]), ("finding", finding), ("second finding", f"and {finding}"))
        for previous, text in zip([finding, *after], after, strict=False):
            if not _LOOSE_END.search(previous):
                yield "addition" if text.startswith("with ") else "place", text


def _vaguer(text: str) -> Iterator[str]:
    """With fewer adjectives: "in the left lower lobe" gives "in the left lobe" and "in the lobe"."""
    if (found := _NOUN_PHRASE.fullmatch(text)) is None:
        return
    lead, article, (*adjectives, noun), rest = found[1], found[2], found[3].split(), found[4]
    if any(word in _JOINING for word in adjectives):
        return
    for kept in ([], *([word] for word in adjectives if not word.endswith("ly"))):
        words = " ".join([*kept, noun])
        own = article if article == "the" else "an" if words[0] in "aeiou" else "a"
        yield from (f"{lead}{own} {words}{end}" for end in ("", rest))


def _stands_alone(text: str) -> bool:
    is_plain = _PLAIN.fullmatch(text) and len(text.split()) <= _MOST_WORDS
    return bool(is_plain) and not any(each.search(text) for each in (_PARTICULAR, _CLAUSE, _LOOSE_END))
