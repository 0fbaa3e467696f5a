"""The ways in which a report words a finding."""

import re
from collections.abc import Iterable, Iterator

from raycap.metrics.concept_names import NameFinder, phrases_of

_HEART = r"(?:heart|cardiac (?:silhouette|shadow)|cardiac)"
# Both the labels' names and the texts are rewritten by these, so that they meet.
_RESPELLINGS = [
    (re.compile(rf"\b(?:{other})\b", re.IGNORECASE), usual)
    for other, usual in (
        (r"(\w+)['\N{RIGHT SINGLE QUOTATION MARK}]s", r"\1"),
        (r"(\w*h)aem(\w+)", r"\1em\2"),
        (r"o(edem\w+|esophag\w+)", r"\1"),
        (r"(\w*)thoraces", r"\1thorax"),
        (r"(metasta|steno|thrombo|ectasi|atelecta|prosthe)ses", r"\1sis"),
        (r"(calcul|thromb)i", r"\1us"),
        (r"(\w*fistul|bull)ae", r"\1a"),
        (r"diverticul[ai]", "diverticulum"),
        (r"(?:thrombo)?embol(?:i|us|ism)", "embolism"),
        (r"tumou?rs?", "neoplasm"),
        (r"stones?", "calculus"),
        (r"gall ?(?:stones?|calculus)", "cholelithiasis"),
        (r"w/o", "without"),
        (r"calcinosis", "calcification"),
        (r"dilations?", "dilatation"),
        (r"infarcts?", "infarction"),
        (r"infiltrates?", "infiltration"),
        (r"bleed(?:ing|s)?", "hemorrhage"),
        (r"herniations?", "hernia"),
        (r"opacifications?", "opacity"),
        (r"adenopathy", "lymphadenopathy"),
        (r"atelectatic", "atelectasis"),
        (r"fractured", "fracture"),
        (rf"enlarged {_HEART}(?! \w+ (?:node|chamber))|{_HEART} enlargement", "cardiomegaly"),
        (rf"enlargement of the {_HEART}", "cardiomegaly"),
        (
            rf"(?:the )?{_HEART}(?: size)? (?:is|was|appears|remains) ((?:\w+ ){{0,2}})enlarged",
            r"\1cardiomegaly",
        ),
    )
]
_SIDE = re.compile(r"^(left|right|bilateral)( sided)? (?=\w)")
_TRAILING = re.compile(r", device$| NOS\b")
_ALSO_SAID = {
    "pleural effusion": ("effusion", "pleural fluid"),
    "pulmonary edema": ("edema",),
    "lung opacity": ("opacity",),
    "airspace opacity": ("opacity",),
    "lung lesion": ("nodule", "mass"),
    "enlarged cardiomediastinum": ("widened mediastinum", "mediastinal widening"),
    "catheter device": ("catheter",),
    "support device": ("tube", "catheter", "pacemaker", "picc", "central line"),
}
"""Mostly for the labels of the public chest sets. A wording counts unless it is a label itself."""
_ELSEWHERE = ("pericardial effusion", "joint effusion", "soft tissue edema")
"""These hold one of those wordings, and do not mean its finding."""
_NO_MASS = ("mass effect", "mass like")


def respelled(text: str) -> str:
    for other, usual in _RESPELLINGS:
        text = other.sub(usual, text)
    return text


class Wordings:
    """Finds the findings in a text that is `respelled`. A finding goes by its name, less any side."""

    def __init__(self, names: Iterable[str]) -> None:
        phrases = (phrases_of(respelled(_TRAILING.sub("", name).replace("_", " "))) for name in sorted(names))
        named = [[_SIDE.sub("", " ".join(phrase)) for phrase in each] for each in phrases if each]
        self._finding = {wording: each[0] for each in named for wording in each}
        elsewhere = [each for each in _ELSEWHERE if each.split()[-1] not in self._finding]
        for finding, *_ in named:
            for wording in _other_wordings(finding):
                self._finding.setdefault(wording, finding)
        self._finder = NameFinder([*self._finding, *elsewhere, *_NO_MASS])

    def mentions(self, text: str, first: int, last: int) -> Iterator[tuple[str, int, int]]:
        """Each finding between these places, with where it starts and ends."""
        for phrase, start, end in self._finder.mentions(text, first, last):
            if finding := self._finding.get(" ".join(phrase)):
                yield finding, start, end


def _other_wordings(finding: str) -> tuple[str, ...]:
    what, _, where = finding.partition(" of ")
    return (f"{what} of the {where}", f"{where} {what}") if where else _ALSO_SAID.get(finding, ())
