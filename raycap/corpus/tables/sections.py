"""Cuts sections, such as Findings and Impression, from the text of a report."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from raycap.corpus.tables.headings import (
    FINDINGS,
    IMPRESSION,
    MEANINGS,
    OTHER,
    PART,
    meaning_by_words,
    names_in,
    singular,
)

# From the start of a line or a sentence to a colon, or a short line.
_CLAUSE = re.compile(r"(?:^|(?<=[.:!?]))([^\n.:!?]++)(?::\**|$)", re.MULTILINE)
_MAIN = r"(?=[A-Z])(?i:findings?|impressions?|conclusions?|opinion|comparison|technique|indications?|history)"
# Such as `[Findings]`, `Findings - ` and `2. Findings:`, and a signature, which need have no colon.
_OTHER_FORMS = re.compile(
    rf"^[ \t]*(?:\[|[0-9][.)] *)?({_MAIN})(?:\]:?| *[;:]| +[-\N{{EN DASH}}\N{{EM DASH}}] )"
    r"|^(?:[ \t]*[-_=]{4,}\s*+)?[ \t]*(?=[A-Z])((?i:(?:electronically )?signed by|dictated by))\b",
    re.MULTILINE,
)
_ITEM = re.compile(r"(?:\n|: )[ \t]*[0-9]{1,2}\.$")
_LONGEST_ALONE = 40
_PHRASE = re.compile(r"[^\W\d_][\w ()/,&'#-]{2,70}")
_AS_A_TITLE = re.compile(r"[A-Z][a-z-]+(?: [a-z-]+|(?:,? (?:[A-Z][\w-]*|and|of|for)){0,4})")
_WORD = re.compile(r"\b(?!hours|hrs)[a-z]{3}", re.IGNORECASE)


class Heading(NamedTuple):
    text: str
    start: int
    end: int
    names: Sequence[str] = ()
    """The known names that it is made of."""
    meanings: Sequence[str] = ()
    """Empty if it is not understood."""


class Sections:
    """Any heading ends a section, except those of its own paragraphs.

    Those are the names of views and body parts, as in `LUNGS:`, any heading in small letters below one in
    capitals, and any unknown heading in a section that begins with a paragraph's.
    """

    def __init__(self, wanted: Sequence[str]) -> None:
        self.wanted = list(map(singular, wanted))
        self.not_understood = Counter[str]()
        """The headings that it has met and does not know."""
        self._meanings = {name: name for name in self.wanted} | MEANINGS
        known = sorted(self._meanings, key=len, reverse=True)
        one = "(?:{})(?:S|\\(S\\))?".format("|".join(re.escape(name.upper()) for name in known))
        self._last_words = re.compile(rf"\b{one}(?: *(?:/|&|AND) *{one})? *$")

    def of(self, report: str) -> str:
        """The wanted sections in the order in which they are wanted, on one line."""
        found = self.split(report)
        chosen = [text for name in self.wanted for text in self._texts(name, found)]
        return " ".join(" ".join(dict.fromkeys(chosen)).split())

    def split(self, report: str) -> list[tuple[Heading, str]]:
        """Each section's heading and its text."""
        report = _OTHER_FORMS.sub(lambda found: f"{found[1] or found[2]}: ", report)
        headings, has_paragraphs, main = list[Heading](), False, None
        for heading in self._headings(report):
            above = headings[-1] if headings else None
            self.not_understood.update([heading.text] * (not heading.meanings))
            is_lesser = above and above.text.isupper() and not heading.text.isupper()
            if is_lesser and _ITEM.search(report[max(0, heading.start - 9) : heading.start]):
                continue
            if above and not heading.names and not {*heading.meanings} - {PART}:
                is_first = not report[above.end : heading.start].strip()
                may_have_paragraphs = not {FINDINGS, IMPRESSION, PART}.isdisjoint(above.meanings)
                has_paragraphs |= is_first and may_have_paragraphs
                if is_lesser or has_paragraphs or (may_have_paragraphs and heading.meanings):
                    continue
            main = heading if {FINDINGS, IMPRESSION} & {*heading.meanings} else main
            # The findings go on after a remark among their paragraphs.
            resumes = main and PART in heading.meanings and IMPRESSION not in main.meanings
            headings.append(
                main._replace(start=heading.start, end=heading.start) if main and resumes else heading
            )
            has_paragraphs = bool(resumes)
        ends = [heading.start for heading in headings[1:]] + [len(report)]
        return [(heading, report[heading.end : end]) for heading, end in zip(headings, ends, strict=False)]

    def _texts(self, name: str, found: Sequence[tuple[Heading, str]]) -> list[str]:
        """A synonym counts only where the name itself is missing: a SUMMARY may follow an IMPRESSION."""
        meaning = self._meanings[name]
        own = [text for heading, text in found if name in (heading.names or heading.meanings)]
        alike = [text for heading, text in found if meaning in heading.meanings and meaning != OTHER]
        # A view's name may also be the report's title, with only a date after it.
        views = [text for heading, text in found if PART in heading.meanings and _WORD.search(text)]
        return next(
            filter(lambda texts: "".join(texts).strip(), (own, alike, views * (meaning == FINDINGS))), []
        )

    def _headings(self, report: str) -> Iterator[Heading]:
        """A known name counts alone on its line too, and in capitals wherever a colon follows it.

        Below one that is in capitals and has no colon, so may the others be.
        """
        are_bare = False
        for clause in _CLAUSE.finditer(report):
            start, end = clause.span()
            has_colon, begins_line = end > clause.end(1), not start or report[start - 1] == "\n"
            if not has_colon and not (begins_line and end - start <= _LONGEST_ALONE):
                continue
            text = " ".join(clause[1].strip(" \t\r*#-\N{BULLET}").split())
            if known := self._known(text, start, end):
                are_bare = not has_colon and text.isupper()
                yield known
            elif has_colon:
                is_shaped = _looks_like_a_heading(text, report, start)
                meaning = meaning_by_words(text) if is_shaped else None
                if meaning in (None, PART) and (last := self._last_words.search(clause[1][-80:])):
                    yield from filter(None, [self._known(last[0].strip(), clause.end(1) - len(last[0]), end)])
                elif is_shaped:
                    yield Heading(text, start, end, (), [meaning] if meaning else [])
            elif are_bare and _stands_alone(text, report, start):
                meaning = meaning_by_words(text)
                yield Heading(text, start, end, (), [meaning] if meaning else [])

    def _known(self, text: str, start: int, end: int) -> Heading | None:
        names = [singular(text)] if singular(text) in self._meanings else names_in(text)
        if all(name in self._meanings for name in names):
            return Heading(text, start, end, names, [self._meanings[name] for name in names])
        return None


def _stands_alone(text: str, report: str, start: int) -> bool:
    """In capitals, between a blank line and text in small letters."""
    above, below = report[max(0, start - 200) : start], report[start : start + 200].split("\n")[1:]
    is_apart = not above.removesuffix("\n").rpartition("\n")[2].strip()
    has_text = not next(filter(str.strip, below), "A").isupper()
    return is_apart and has_text and text.isupper() and bool(_PHRASE.fullmatch(text))


def _looks_like_a_heading(text: str, report: str, start: int) -> bool:
    """And not like the middle of a sentence that was wrapped, or a time of day."""
    before = report[max(0, start - 200) : start]
    line_above = before.removesuffix("\n").rpartition("\n")[2].strip()
    begins_line, follows_sentence = before.endswith("\n") or not start, line_above[-1:] in ".:!?_"
    if text[-1:].isdigit() or (not begins_line and before[-1] == ":"):
        return False
    if text.isupper() and _PHRASE.fullmatch(text):
        return follows_sentence or not line_above.isupper()
    return begins_line and follows_sentence and bool(_AS_A_TITLE.fullmatch(text))
