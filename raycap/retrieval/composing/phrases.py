"""Cuts a caption into phrases that can be joined again, across captions, as a sentence.

Most radiology captions open in one way, which the slots follow. The cuts are made at English words.

    Axial | CT | of the abdomen | with contrast | showing | a mass | in the left lobe | of the liver | (arrow)
"""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from raycap.metrics.overlap import REMEMBERED_TEXTS
from raycap.metrics.rouge import words_of

SLOTS = (
    "plane",
    "view",
    "form",
    "region",
    "setting",
    "verb",
    "finding",
    "second finding",
    "place",
    "organ",
    "addition",
    "pointer",
)

_SENTENCE_END = re.compile(r"(?<=[a-z)]{2}[.;])\s+(?=[A-Z(])|(?<=[a-z]{3}\.)(?=[A-Z][a-z])")
_VERB = re.compile(
    r",? (show(?:s|ed|ing)|(?:demonstrat|illustrat)(?:es|ed|ing)|(?:reveal|depict)(?:s|ed|ing)) "
)
_IMAGE = re.compile(
    r"\b(?:image|imaging|scan|view|section|[a-z]*gra(?:ph|phy|m)|x-ray|ultrasound|CT|MRI)\)?$", re.IGNORECASE
)
_PREPOSITION = re.compile(r",? (?=(?:of|in|at|on|within|with|after) )")
_NOUN_PHRASE = re.compile(r"((?:[a-z]+ )?)(an?|the) ([a-z -]+)")
_JOINING = frozenset(
    {"and", "or", "to", "from", "by", "for", "into", "between", "around", "over", "the", "a", "an"}
)
_POINTER = re.compile(r" ?\((?:[a-z]+ )?(?:arrow|arrowhead|asterisk)s?\)")
_PLAIN = re.compile(r"[A-Za-z][A-Za-z0-9 /-]*(?: \([A-Z]+\)[A-Za-z /-]*)?")
# A number that stands alone, or a reference, was true of one patient or one article only.
_PARTICULAR = re.compile(r"(?<![A-Za-z])\d|\b(?:fig|figure|case|same|our|his|her)\b", re.IGNORECASE)
_CLAUSE = re.compile(
    r"\b(?:which|that|is|was|are|were|be|has|had|have|it|there|can|also|show\w*|note)\b", re.IGNORECASE
)
_LOOSE_END = re.compile(
    r"\b(?:and|or|a|an|the|as|to|this|both|consistent|compatible|suggestive|associated|along|[a-z]+ed)$"
)
# These nouns say nothing without the "of ..." that followed them.
_RELATION = re.compile(
    r"\b(?:level|presence|absence|evidence|area|areas|part|portion|aspect|end|tip|appearance|position|site|size|"
    r"time|signs?|loss|amount|extent|relationship|measurement|course|origin|location|pattern)$"
)
_MOST_WORDS = 10


class Phrase(NamedTuple):
    slot: str
    text: str
    words: tuple[str, ...]
    """As ROUGE reads them."""
    takes_of: bool
    """Whether "of ..." followed it. "CT" takes a region and "Abdominal CT" none, as "lobe" takes an organ."""


@lru_cache(REMEMBERED_TEXTS)
def phrases_of(caption: str) -> list[Phrase]:
    """Those of its first sentence that stand by themselves, and could be said of another image."""
    sentence = _SENTENCE_END.split(" ".join(caption.split()), 1)[0].rstrip(".; ")
    return [
        Phrase(slot, text, tuple(words_of(text)), takes_of)
        for slot, whole, takes_of in _cut(sentence)
        if slot in ("verb", "pointer") or _stands_alone(whole)
        for text in dict.fromkeys([whole, *_vaguer(whole)])
    ]


Cut = tuple[str, str, bool]
"""A phrase's slot, its text, and whether it takes "of"."""


def _cut(sentence: str) -> Iterator[Cut]:
    yield from (("pointer", found.strip(), False) for found in _POINTER.findall(sentence))
    opening, *said = _VERB.split(_POINTER.sub("", sentence), 1)
    (view, has_region), *after = _parts(opening)
    if said or _IMAGE.search(view):
        yield from _view(view, has_region)
        yield from _circumstances(after)
    if said:
        yield "verb", said[0], False
        yield from _findings(_parts(said[1]))


def _view(text: str, has_region: bool) -> Iterator[Cut]:
    """Its first and last words may also go round another view: "axial" and "image" round "CT"."""
    first, *others = text.split(" ")
    is_word = first.isalpha() and first[1:] == first[1:].lower()
    yield "view", text[0].lower() + text[1:] if is_word else text, has_region
    if others and is_word and first.lower() not in _JOINING and not _IMAGE.search(first):
        yield "plane", first.lower(), False
    if others and others[-1] in ("image", "scan", "view"):
        yield "form", others[-1], has_region


def _circumstances(parts: list[tuple[str, bool]]) -> Iterator[Cut]:
    for place, (text, takes_of) in enumerate(parts):
        if _IMAGE.search(text):
            continue
        if not text.startswith("of "):
            if not takes_of:
                yield "setting", text, False
        elif place == 0:
            yield "region", text, False
            yield from _anatomy(text, False)


def _findings(parts: list[tuple[str, bool]]) -> Iterator[Cut]:
    finding = parts[0][0]
    if not (finding.startswith("the ") or finding.endswith(" side") or _IMAGE.search(finding)):
        yield from (("finding", finding, True), ("second finding", f"and {finding}", True))
        yield "addition", f"with {finding}", False
    for (previous, _), (text, takes_of) in pairwise(parts):
        if _LOOSE_END.search(previous):
            continue
        preposition, _, rest = text.partition(" ")
        if preposition == "of":
            yield from _anatomy(text, takes_of)
        elif preposition == "with" and not rest.startswith("the "):
            yield "addition", text, False
        elif preposition != "with" and rest.startswith("the "):
            yield "place", text, takes_of


def _anatomy(text: str, takes_of: bool) -> Iterator[Cut]:
    """What is "of the liver" in one caption may be "in the liver" in another."""
    if text.startswith("of the ") and not text.endswith(("patient", "lesion", "mass", "tumor")):
        yield from (("organ", text, False), ("place", text.replace("of", "in", 1), takes_of))


def _parts(text: str) -> list[tuple[str, bool]]:
    """Cut before each preposition, each with whether "of" follows it."""
    parts = _PREPOSITION.split(text)
    return [
        (part, following.startswith("of ")) for part, following in zip(parts, [*parts[1:], ""], strict=True)
    ]


def _vaguer(text: str) -> Iterator[str]:
    """With fewer adjectives: "in the left lower lobe" gives "in the left lobe" and "in the lobe"."""
    if (found := _NOUN_PHRASE.fullmatch(text)) is None:
        return
    lead, article, (*adjectives, noun) = found[1], found[2], found[3].split() or [""]
    if any(word in _JOINING for word in adjectives):
        return
    for kept in ([], *([word] for word in adjectives if not word.endswith("ly"))):
        words = " ".join([*kept, noun])
        own = article if article == "the" else "an" if words.startswith(tuple("aeiou")) else "a"
        yield f"{lead}{own} {words}"


def _stands_alone(text: str) -> bool:
    is_plain = _PLAIN.fullmatch(text) and len(text.split()) <= _MOST_WORDS
    return bool(is_plain) and not any(
        each.search(text) for each in (_PARTICULAR, _CLAUSE, _LOOSE_END, _RELATION)
    )
