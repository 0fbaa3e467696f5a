"""Cuts sections, such as Findings and Impression, from the text of a report."""

import re
from collections.abc import Sequence

# Only these end a section. "Lungs:" or "HEART:" is a part of the findings.
_HEADINGS = (
    *("finding", "impression", "conclusion", "opinion", "summary", "recommendation", "notification"),
    *("indication", "clinical indication", "history", "clinical history", "clinical information"),
    *("reason for exam", "reason for examination", "exam", "examination", "procedure", "technique"),
    *("comparison", "addendum", "wet read", "signed by", "electronically signed by"),
)


class Sections:
    """A heading is alone on its line, or has a colon and begins a sentence or is in capitals."""

    def __init__(self, wanted: Sequence[str]) -> None:
        self.wanted = list(map(_singular, wanted))
        known = sorted({*_HEADINGS, *self.wanted}, key=len, reverse=True)
        one = "(?:{})(?:s|\\(s\\))?".format("|".join(re.escape(name).replace(r"\ ", " +") for name in known))
        self._heading = re.compile(rf"\b({one}(?: *(?:/|&|and) *{one})?)[ \t]*(:|\r?$)", re.I | re.M)

    def of(self, report: str) -> str:
        """The wanted sections in the order in which they are wanted, on one line."""
        found = self.split(report)
        chosen = [text for name in self.wanted for names, text in found if name in names]
        return " ".join(" ".join(dict.fromkeys(chosen)).split())

    def split(self, report: str) -> list[tuple[list[str], str]]:
        """Each section's names, of which "Findings and impression" has two, and its text."""
        marks = [mark for mark in self._heading.finditer(report) if _is_heading(mark)]
        ends = [mark.start() for mark in marks[1:]] + [len(report)]
        return [
            (list(map(_singular, re.split(r"/|&|\band\b", mark[1].lower()))), report[mark.end() : end])
            for mark, end in zip(marks, ends, strict=False)
        ]


def _is_heading(mark: re.Match[str]) -> bool:
    before = mark.string[max(0, mark.start() - 80) : mark.start()].rstrip(" \t")
    if not before or before[-1] in "\r\n":
        return True
    return mark[2] == ":" and (before[-1] in ".!?" or mark[1].isupper())


def _singular(name: str) -> str:
    return " ".join(name.lower().split()).removesuffix("(s)").removesuffix("s")
