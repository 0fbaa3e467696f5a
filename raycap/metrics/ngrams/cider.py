"""CIDEr-D (Vedantam et al., 2015), as pycocoevalcap computes it for one reference an image."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from raycap.metrics.ngrams.counting import LONGEST, Ngram, ngrams_of
from raycap.metrics.scorer import Scorer

_LENGTH_SPREAD = 6


class Cider(Scorer):
    both_empty = 0.0

    def weigh_by(self, references: Sequence[str]) -> None:
        holding = Counter(ngram for text in references for counts in ngrams_of(text) for ngram in counts)
        self.rarest = math.log(max(len(references), 1))
        self.idf = {ngram: self.rarest - math.log(count) for ngram, count in holding.items() if count > 1}

    def score(self, captions: Sequence[str], references: Sequence[str]) -> np.ndarray:
        vectors = {text: self._vectors(text) for text in {*captions, *references}}

        def cider(caption: str, reference: str) -> float:
            cosines = (
                sum(min(own[ngram], true[ngram]) * true[ngram] for ngram in sorted(own.keys() & true.keys()))
                / (own_norm * true_norm or 1)
                for (own, own_norm), (true, true_norm) in zip(
                    vectors[caption], vectors[reference], strict=True
                )
            )
            # pycocoevalcap takes a text's pairs of words for its length.
            gap = ngrams_of(caption)[1].total() - ngrams_of(reference)[1].total()
            return 10 * sum(cosines) / LONGEST * math.exp(-((gap / _LENGTH_SPREAD) ** 2) / 2)

        return np.array([[cider(*pair) for pair in zip(captions, references, strict=True)]])

    def _vectors(self, text: str) -> list[tuple[dict[Ngram, float], float]]:
        """For each length, the TF-IDF weights and their norm."""
        weighted = (
            {ngram: count * self.idf.get(ngram, self.rarest) for ngram, count in counts.items()}
            for counts in ngrams_of(text)
        )
        return [(weights, math.hypot(*weights.values())) for weights in weighted]
