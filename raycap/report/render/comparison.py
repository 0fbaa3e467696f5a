"""The page of `raycap compare`: the tests, and the images and concepts on which two sides differ most."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from raycap.corpus.corpus import Corpus
from raycap.report.render.examples import Gallery, Judged, gallery_of
from raycap.report.render.mistakes import Tally, concept_tallies
from raycap.report.render.page import render

_CONCEPTS = 1_000


class Changed(NamedTuple):
    """One concept's images on which only one side is right."""

    label: str
    support: int
    only_a: list[str]
    only_b: list[str]


class Comparison(NamedTuple):
    sides: Sequence[str]
    outcome: Mapping[str, Any]
    """What `raycap compare --json` prints."""
    split: str
    wins: list[tuple[str, int, int, int]]
    """For each task's metric, the images on which A is better, neither is, and B is."""
    concepts: list[Changed]
    names: Mapping[str, str]
    settings: Sequence[tuple[str, str, str]]
    """Each that differs, with both values."""
    gallery: Gallery
    unit: str


def comparison_page(
    sides: Sequence[str],
    outcome: Mapping[str, Any],
    corpus: Corpus,
    judged: Sequence[Judged],
    settings: Sequence[tuple[str, str, str]] = (),
) -> bytes:
    split = judged[0].split
    concepts = next((changed_concepts(each) for each in judged if each.task == "concepts"), [])
    leads = [[[(split, key) for key in (*each.only_a, *each.only_b)] for each in concepts]]
    gallery = gallery_of(corpus, judged, ["A", "B"], leads)
    wins = [_wins(each) for each in judged if each.scores]
    unit = "image" if corpus.splits[split].views is None else "study"
    page = Comparison(sides, outcome, split, wins, concepts, corpus.names, settings, gallery, unit)
    return render(page, "comparison.html")


def _wins(judged: Judged) -> tuple[str, int, int, int]:
    a, b = judged.scores
    leads = [b[key] - score for key, score in a.items()]
    return (
        str(judged.metric),
        sum(each < 0 for each in leads),
        leads.count(0),
        sum(each > 0 for each in leads),
    )


def changed_concepts(judged: Judged) -> list[Changed]:
    """Those on which the sides disagree most often come first."""
    a, b = (concept_tallies(judged.gold or {}, side) for side in judged.predicted)
    found = []
    for label in a | b:
        first, second = (side.get(label, Tally([], [], [])) for side in (a, b))
        wrong_a, wrong_b = ({*each.missed, *each.false} for each in (first, second))
        if wrong_a != wrong_b:
            found.append(Changed(label, first.support, sorted(wrong_b - wrong_a), sorted(wrong_a - wrong_b)))
    return sorted(found, key=lambda each: -len(each.only_a) - len(each.only_b))[:_CONCEPTS]
