"""The medical terms of a caption: scispaCy's entities, or else the corpus's concept names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module, metadata
from typing import NamedTuple

from raycap.errors import InputError
from raycap.explain.regions import WHOLE, Region

SCISPACY = "en_core_sci_sm"
Span = tuple[int, int]

# Longer wordings come first. An acronym that is also a word must be in capitals.
_MODALITIES = {
    "C1699633": r"PET[-/ ]CT",
    "C0032743": r"positron[- ]emission tomography|(?-i:PET)",
    "C0920367": r"optical coherence tomography|(?-i:OCT)",
    "C0040405": r"(?:x-ray )?compute(?:d|ri[sz]ed) tomogra(?:phy|m)|(?:CE|HR|CB|MD|NC)?CT|(?-i:CAT|CTA)",
    "C0024485": r"magnetic resonance(?: imag(?:ing|e))?|f?MRI|(?-i:MR|MRA|MRCP)",
    "C0041618": r"(?:ultra)?sonogra(?:phy|m|phic)|ultrasound|echocardiogra(?:phy|m|phic)|(?-i:US|USG)",
    "C0002978": r"(?:angio|arterio)gra(?:phy|m|phic)",
    "C1306645": r"(?:plain )?(?:x[- ]?ray|radiograph(?:y|ic)?)|(?-i:CXR)",
}
_MODALITY = re.compile(
    r"\b(?:"
    + "|".join(f"(?P<{cui}>{wording})" for cui, wording in _MODALITIES.items())
    + r")s?(?: scans?)?\b",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W_]+")
# What UMLS adds to a name, and no caption says.
_QUALIFIERS = re.compile(r"\s*\([^()]*\)$|, nos$|^(bone )?structure of (the )?|^entire | structure$")
_DENIAL = re.compile(
    r"\b(?:no|without|absence of|negative for|free of)\b"
    r".*?(?=[.;:()](?![0-9])|\b(?:but|with|show\w*|reveal\w*|demonstrat\w*|however|there)\b|$)",
    re.IGNORECASE,
)
_PLAIN_WORDS = re.compile(
    r"after|also|and|are|but|demonstrat\w+|during|figure|for|from|has|images?|into|its|patients?|reveal\w*"
    r"|scans?|seen|show\w*|that|the|there|this|views?|was|were|which|with|within|\d+|..?",
    re.IGNORECASE,
)


class Term(NamedTuple):
    text: str
    span: Span | None
    """Where it is in the caption. A predicted concept that the caption does not name has none."""
    cui: str | None = None

    @property
    def is_modality(self) -> bool:
        return self.cui in _MODALITIES

    def framed(self) -> Region:
        return Region(self.text, WHOLE, modality=True, cui=self.cui)


def scispacy_version() -> str | None:
    try:
        return metadata.version(SCISPACY)
    except metadata.PackageNotFoundError:
        return None


class TermFinder:
    def __init__(self, names: Mapping[str, str], scispacy: bool = False) -> None:
        self.names = names
        self.phrases = {phrase: cui for cui in sorted(names, reverse=True) for phrase in _phrases(names[cui])}
        self.longest = max(map(len, self.phrases), default=0)
        try:
            self.reader = import_module(SCISPACY).load() if scispacy else None
        except ImportError as error:
            raise InputError(
                f"The terms come from scispaCy's {SCISPACY}, which cannot be imported here: {error}. "
                "Install it on every node, or set `terms: names`."
            ) from error

    def __call__(self, caption: str, cuis: Sequence[str] = ()) -> list[Term]:
        """The modalities, the caption's other terms, then the other `cuis`. Each comes once.

        A term that the caption denies, as in "no effusion", is left out: there is nothing to point at.
        """
        modalities = [Term(each[0], each.span(), each.lastgroup) for each in _MODALITY.finditer(caption)]
        others = self._entities(caption) if self.reader else self._named(caption, (0, len(caption)))
        taken = [*(term.span for term in modalities), *_denied(caption)]
        terms = [*modalities, *(term for term in others if not overlaps(term.span, taken))]
        terms += [Term(self.names.get(cui, cui), None, cui) for cui in cuis]
        first: dict[str, Term] = {}
        for term in terms:
            first.setdefault(term.cui or term.text.casefold(), term)
        return sorted(first.values(), key=lambda term: not term.is_modality)

    def _entities(self, caption: str) -> Iterator[Term]:
        """An entity takes the concept of the last name in it, which is the head of most English phrases."""
        for entity in self.reader(caption).ents if self.reader else ():
            span = entity.start_char, entity.end_char
            named = list(self._named(caption, span))
            yield Term(entity.text, span, named[-1].cui if named else None)

    def _named(self, caption: str, span: Span) -> Iterator[Term]:
        """Left to right, the longest name at each word."""
        words, start = list(_WORD.finditer(caption, *span)), 0
        stems = tuple(_stem(word[0]) for word in words)
        while start < len(words):
            sizes = range(min(self.longest, len(words) - start), 0, -1)
            if size := next((size for size in sizes if stems[start : start + size] in self.phrases), 0):
                first, last = words[start].start(), words[start + size - 1].end()
                yield Term(caption[first:last], (first, last), self.phrases[stems[start : start + size]])
            start += size or 1


def other_words(caption: str, terms: Sequence[Term]) -> list[Term]:
    """The caption's words that could name something in the image, outside its terms and denials."""
    known = {word for term in terms for word in _WORD.findall(term.text.casefold())}
    taken = [*_denied(caption), *(each.span() for each in _MODALITY.finditer(caption))]
    words: dict[str, Term] = {}
    for word in re.finditer(r"[^\W_]+(?:-[^\W_]+)*", caption):
        if not (_PLAIN_WORDS.fullmatch(word[0]) or overlaps(word.span(), taken)):
            words.setdefault(word[0].casefold(), Term(word[0], word.span()))
    spans = [term.span for term in terms]
    return [word for text, word in words.items() if text not in known and not overlaps(word.span, spans)]


def overlaps(span: Span | None, others: Sequence[Span | None]) -> bool:
    return span is not None and any(other and other[0] < span[1] and span[0] < other[1] for other in others)


def _denied(caption: str) -> list[Span]:
    return [denial.span() for denial in _DENIAL.finditer(caption)]


def _phrases(name: str) -> set[tuple[str, ...]]:
    """UMLS writes "Pancreatitis, Acute" for what a caption calls acute pancreatitis."""
    plain = _QUALIFIERS.sub("", name.lower())
    wordings = (plain, " ".join(reversed(plain.split(", "))))
    return {tuple(map(_stem, _WORD.findall(wording))) for wording in wordings} - {()}


def _stem(word: str) -> str:
    word = word.lower()
    if len(word) > 4 and word.endswith(("ies", "sses")):
        return f"{word[:-3]}y" if word.endswith("ies") else word[:-2]
    return word[:-1] if len(word) > 3 and word[-1] == "s" and word[-2] not in "isu" else word
