"""The medical terms of a caption: scispaCy's entities, or else the corpus's concept names."""

import re
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module, metadata
from typing import NamedTuple

from raycap.errors import InputError
from raycap.explain.regions import WHOLE, Region
from raycap.metrics.concept_names import WORD, NameFinder, phrases_of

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
        self.finder = NameFinder(names.values())
        self.cuis = {
            phrases_of(names[cui])[0]: cui for cui in sorted(names, reverse=True) if phrases_of(names[cui])
        }
        try:
            self.reader = import_module(SCISPACY).load() if scispacy else None
        except ImportError as error:
            raise InputError(
                f"The terms come from scispaCy's {SCISPACY}, which cannot be imported here: {error}. "
                "On every node, run `pip install scispacy` and install that model from scispaCy's releases, "
                "or set `terms: names`."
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
        for name, first, last in self.finder.mentions(caption, *span):
            yield Term(caption[first:last], (first, last), self.cuis[name])


def other_words(caption: str, terms: Sequence[Term]) -> list[Term]:
    """The caption's words that could name something in the image, outside its terms and denials."""
    known = {word for term in terms for word in WORD.findall(term.text.casefold())}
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
