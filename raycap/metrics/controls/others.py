"""The other images' captions, against which `image_gain` sets an image's own.

For `rouge1`, `name_f1` and `umls_f1`, the mean is over all of them. Any other metric samples a few, and so
takes nine times as long. The gain's interval is a little too wide, because it treats the others as fixed.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np

from raycap.metrics.controls.gold_sets import GoldSets
from raycap.metrics.overlap import Overlap

SAMPLED = 8
"""How many others stand for all, under a metric that must score them pair by pair."""


class Others:
    def __init__(self, references: Sequence[str]) -> None:
        self.ring = sorted(references) or [""]
        np.random.default_rng(0).shuffle(self.ring)
        self.places = defaultdict[str, list[int]](list)
        for place, text in enumerate(self.ring):
            self.places[text].append(place)
        self._sets: dict[Overlap, GoldSets[Hashable]] = {}

    def mean(self, scorer: Overlap, captions: Sequence[str], own: Sequence[str] | None) -> np.ndarray:
        """Each caption's exact mean score against all the references, but for its `own` image's."""
        if scorer not in self._sets:
            self._sets[scorer] = GoldSets([scorer.items_in(text) for text in self.ring])
        means = np.array([self._sets[scorer].mean_f1(scorer.items_in(text)) for text in captions])
        if own is None or len(self.ring) < 2:
            return means
        without = (means * len(self.ring) - scorer.score(captions, own)[0]) / (len(self.ring) - 1)
        return np.where([text in self.places for text in own], without, means)

    def after(self, own: Sequence[str], steps: int) -> list[str]:
        """The reference that follows each of these by so many steps, around a fixed random ring.

        So every reference is used equally often, and a caption that is the same for all gains nothing. A text
        that many images have takes its places in turn. Neighbours with one text, such as samples, share one.
        """
        turns, found = Counter[str](), []
        for text, alike in groupby(own):
            places = self.places.get(text, [-1])
            found += [self.ring[(places[turns[text] % len(places)] + steps) % len(self.ring)] for _ in alike]
            turns[text] += 1
        return found


def other_images(pixels: np.ndarray) -> Iterator[np.ndarray]:
    """For each row, the other images in turn. Neighbouring samples of one image count once."""
    is_new = np.array([True, *(not np.array_equal(*pair) for pair in pairwise(pixels))])
    firsts, image = np.flatnonzero(is_new), np.cumsum(is_new) - 1
    return (pixels[firsts[(image - steps) % len(firsts)]] for steps in steps_among(len(firsts)))


def steps_among(count: int) -> range:
    """How far around a ring of this many to look for others. One that is alone has only itself."""
    return range(1, max(min(SAMPLED, count - 1), 1) + 1)
