"""Concept F1, as the challenge's evaluator computes it."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from raycap.corpus.columnar.unknown import unknown_in

SECONDARY_CONCEPTS = frozenset(
    {
        *("C0002978", "C0040405", "C0024485", "C0032743", "C0041618", "C1306645", "C1140618", "C0037949"),
        *("C0030797", "C0023216", "C0037303", "C0817096", "C0006141", "C0000726", "C0920367"),
    }
)

SHORT_GOLD = 4

Sets = Sequence[Collection[str]]


def f1_from_counts(hits: np.ndarray, predicted: np.ndarray, gold: np.ndarray) -> np.ndarray:
    """The evaluator gives 1 where both sets are empty."""
    total = predicted + gold
    return np.where(total > 0, 2 * hits / np.maximum(total, 1), 1.0)


def known_only(predicted: Sets, gold: Sets) -> Iterator[Collection[str]]:
    """Each prediction, less the labels that its gold leaves unknown. Those are neither right nor wrong."""
    for own, unknown in zip(predicted, map(unknown_in, gold), strict=True):
        yield [label for label in own if label not in unknown] if unknown else own


def counts_of(predicted: Sets, gold: Sets) -> np.ndarray:
    """Three rows, with each image's number of hits, of predicted labels and of gold labels."""
    # One pair of sets at a time: keeping them all makes Python's garbage collector walk the whole heap.
    pairs = zip(map(set, known_only(predicted, gold)), map(set, gold), strict=True)
    return np.fromiter(((len(one & other), len(one), len(other)) for one, other in pairs), (int, 3)).T


def f1(predicted: Sets, gold: Sets) -> np.ndarray:
    return f1_from_counts(*counts_of(predicted, gold))


def f1_secondary(predicted: Sets, manual: Sets) -> np.ndarray:
    """F1 over the 15 modality and anatomy concepts. NaN marks an image whose gold has none of them."""
    sides = known_only(predicted, manual), manual
    kept, gold = ([SECONDARY_CONCEPTS.intersection(each) for each in side] for side in sides)
    return np.where([bool(each) for each in gold], f1(kept, gold), np.nan)


def f1_masked(predicted: Sequence[Sequence[str]], gold: Sets) -> np.ndarray:
    """DS4DH's proposal, which takes a short gold list to be incomplete.

    Against one, a prediction is cut to the gold's length if that scores better, so more concepts are free.
    """
    pairs = zip(known_only(predicted, gold), gold, strict=True)
    cut = [[*own][: len(true)] if len(true) <= SHORT_GOLD else own for own, true in pairs]
    return np.maximum(f1(cut, gold), f1(predicted, gold))
