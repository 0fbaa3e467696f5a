"""ROUGE-1, after the challenge's preprocessing."""

import re
import string
from collections.abc import Sequence

import numpy as np

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def preprocess(caption: str) -> str:
    return re.sub(r"\d+", "number", caption.lower()).translate(_NO_PUNCTUATION)


def rouge1(predicted: Sequence[str], gold: Sequence[str]) -> np.ndarray:
    """The F-measure, without stemming. The evaluator gives 1 where both captions are empty."""
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(["rouge1"], use_stemmer=False)
    return np.array(
        [
            scorer.score(preprocess(reference), preprocess(caption))["rouge1"].fmeasure
            if caption or reference
            else 1
            for caption, reference in zip(predicted, gold, strict=True)
        ],
        dtype=float,
    )
