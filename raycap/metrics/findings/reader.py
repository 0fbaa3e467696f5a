"""Reads what a text says of each finding."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, Literal, NamedTuple

import spacy
from negspacy.negation import Negex

from raycap.metrics.findings import cues
from raycap.metrics.findings.sides import Side, sides_of
from raycap.metrics.findings.wordings import Wordings, respelled

Certainty = Literal["present", "uncertain", "absent"]

# Reports are often wrapped, so a line's end is a sentence's only before a blank line, an item or a capital.
_NEW_LINE = re.compile(r"(?<![.:\s])[ \t\r]*\n\s*(?=\n|[-*•] |\d+[.)] |[A-Z][a-z]|[A-Z ]+:)")
_NEAR = 200
"""No cue's or side's phrase is looked for further from a finding than this many characters."""


class Statement(NamedTuple):
    finding: str
    certainty: Certainty
    side: Side | None
    """A finding on both sides gives two statements."""


class FindingReader:
    def __init__(self, names: Iterable[str]) -> None:
        self._wordings, self._language = Wordings(names), spacy.blank("en")
        self._language.add_pipe("sentencizer")
        self._marks = [
            Negex(self._language, name, terms, extension_name=name)
            for name, terms in (("raycap_denied", cues.DENIALS), ("raycap_doubted", cues.DOUBTS))
        ]

    def __call__(self, text: str) -> set[Statement]:
        text = respelled(" ".join(_NEW_LINE.sub(". ", text.strip()).split()))
        if not any(self._wordings.mentions(text, 0, len(text))):
            return set()
        return {each for sentence in self._language(text).sents for each in self._statements(sentence.text)}

    def _statements(self, sentence: str) -> Iterator[Statement]:
        if not (mentions := list(self._wordings.mentions(sentence, 0, len(sentence)))):
            return
        sentence = sentence if sentence.endswith((".", "?")) else f"{sentence} ."
        parsed = self._in_clauses(sentence)
        spans = [
            parsed.char_span(start, end, "finding", alignment_mode="expand") for _, start, end in mentions
        ]
        parsed.ents = marked = spacy.util.filter_spans(spans)
        for mark in self._marks:
            mark(parsed)
        edges = [0, *(edge for _, *own in mentions for edge in own), len(sentence)]
        gaps = [sentence[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
        for number, ((finding, _, _), (before, after)) in enumerate(
            zip(mentions, pairwise(gaps), strict=True)
        ):
            span = next(each for each in marked if each.end > spans[number].start)
            between = gaps[max(1, number) : min(number + 2, len(mentions))]
            certainty = _certainty(span, before[-_NEAR:], any(map(cues.ALTERNATIVE.fullmatch, between)))
            for side in sides_of(before[-_NEAR:], after[:_NEAR], gaps[0][:_NEAR]) or [None]:
                yield Statement(finding, certainty, side)

    def _in_clauses(self, sentence: str) -> Any:
        """NegEx takes each clause for a sentence, and so keeps a cue within it."""
        starts = {match.start() for match in cues.CLAUSE_START.finditer(sentence)}
        starts |= {match.end() for match in cues.OWN_SUBJECT.finditer(sentence)}
        parsed = self._language.make_doc(sentence)
        for token in parsed:
            token.is_sent_start = token.i == 0 or token.idx in starts
        return parsed


def _certainty(span: Any, before: str, is_alternative: bool) -> Certainty:
    if cues.TAKEN_FOR_GRANTED.search(before):
        return "present"
    if span._.raycap_denied or before.lower().endswith("non-"):
        return "absent"
    return "uncertain" if span._.raycap_doubted or is_alternative else "present"
