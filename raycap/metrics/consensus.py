"""Minimum Bayes risk selection: the best caption is the one that agrees most with the others."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, combinations, zip_longest

import numpy as np

Table = Callable[[Sequence[str], Sequence[str]], np.ndarray]
"""Every caption's score against every reference."""

MOST_SPLICED = 48
"""Sentences. Their pairs grow with the square of this."""
_BETWEEN_SENTENCES = re.compile(r"(?<=[.!?])\s+(?=[A-Z])")


def spliced(candidates: Sequence[str]) -> list[str]:
    """The candidates, then each of their finished sentences alone, and then every pair of those.

    Opening sentences stand before later ones, in a pair and when there are too many.
    """
    by_place = zip_longest(*(_BETWEEN_SENTENCES.split(text.strip()) for text in candidates), fillvalue="")
    sentences = [each for each in dict.fromkeys(chain(*by_place)) if each.endswith((".", "!", "?"))]
    del sentences[MOST_SPLICED:]
    return list(dict.fromkeys([*candidates, *sentences, *map(" ".join, combinations(sentences, 2))]))


def by_consensus(candidates: Sequence[str], references: Sequence[str] | None, table: Table) -> list[str]:
    """The candidates by their mean score, best first. Ties keep their order, and blank ones come last.

    Without `references`, each candidate is scored against the others. A text that comes twice counts twice.
    """
    own = Counter(text for text in candidates if text.strip())
    votes = own if references is None else Counter(text for text in references if text.strip())
    utility = dict.fromkeys(own, 0.0)
    if len(own) > 1 and votes:
        counts = np.array(list(votes.values()))
        weights = counts - np.eye(len(own)) if references is None else counts
        # Rounding keeps equal sums equal, in whatever order their terms were added.
        sums = (table(list(own), list(votes)) * weights).sum(1).round(10)
        utility = dict(zip(own, sums.tolist(), strict=True))
    return sorted(candidates, key=lambda text: -utility.get(text, -np.inf))
