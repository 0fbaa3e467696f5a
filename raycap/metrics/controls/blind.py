"""The best prediction that is the same for every image. A score means little until it beats this one's."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

import numpy as np

from raycap.corpus.submissions import FALLBACK_CAPTION, MAX_CONCEPTS
from raycap.metrics.concept_f1 import SECONDARY_CONCEPTS, f1, f1_masked
from raycap.metrics.controls.gold_sets import GoldSets
from raycap.metrics.panel import Panel
from raycap.metrics.rouge import occurrences_of, words_of

T = TypeVar("T")

_MOST_WORDS = 64
# Beyond these numbers of training images, an even sample of them stands for all.
_TO_FIT, _TO_COMPARE = 10_000, 500
_SHORTLIST = 20


def _some(labels: Sequence[T], most: int) -> Sequence[T]:
    return labels[:: -(-len(labels) // most)]


def blind_concepts(
    gold: Sequence[Collection[str]], manual: Sequence[Collection[str]] | None = None
) -> dict[str, list[str]]:
    """By metric, the set of concepts that scores best on these images."""
    gold = _some(gold, _TO_FIT)
    sets = GoldSets([set(each) for each in gold])
    best = max(sets.best(MAX_CONCEPTS), [], key=lambda concepts: f1([concepts] * len(gold), gold).mean())
    # Masking forgives a longer list.
    commonest = [sets.items[column] for column in np.argsort(-sets.worths(1), kind="stable")[:_SHORTLIST]]
    few, lists = _some(gold, _TO_COMPARE), [commonest[:size] for size in range(len(commonest) + 1)]
    found = {
        "f1": best,
        "f1_masked": max(best, *lists, key=lambda own: f1_masked([own] * len(few), few).mean()),
    }
    kept = [own for each in _some(manual or [()], _TO_FIT) if (own := SECONDARY_CONCEPTS.intersection(each))]
    return found | {"f1_secondary": GoldSets(kept).best(MAX_CONCEPTS) or best}


def blind_labels(gold: Sequence[Collection[str]]) -> dict[str, list[str]]:
    """By metric, the labels that score best on these images. No label's F1 is harmed by predicting it."""
    counts = Counter(label for labels in gold for label in set(labels))
    commonest = sorted(counts, key=lambda label: (-counts[label], label))[:MAX_CONCEPTS]
    hits = np.cumsum([0, *(counts[label] for label in commonest)])
    scores = hits / np.maximum(len(gold) * np.arange(len(hits)) + counts.total(), 1)
    return {"macro_f1": commonest, "micro_f1": commonest[: scores.argmax()]}


def blind_words(captions: Sequence[str]) -> str:
    """The text with the best ROUGE-1 on these captions: no sentence, but words in their usual order."""
    captions = _some(captions, _TO_FIT)
    chosen = GoldSets([occurrences_of(text) for text in captions]).best(_MOST_WORDS)
    places = defaultdict(list)
    for words in map(words_of, _some(captions, _TO_COMPARE)):
        for index, word in enumerate(words):
            places[word].append(index / len(words))
    words = [item if isinstance(item, str) else item[0] for item in chosen]
    usual = (
        (np.quantile(places[word] or [1], (words[:index].count(word) + 0.5) / words.count(word)), word)
        for index, word in enumerate(words)
    )
    return " ".join(word for _, word in sorted(usual)) or FALLBACK_CAPTION


def typical_captions(captions: Sequence[str], count: int) -> list[str]:
    """Those of these captions with the best mean ROUGE-1 against them all, best first."""
    captions = _some(captions, _TO_FIT)
    items = {text: occurrences_of(text) for text in captions}
    sets = GoldSets([items[text] for text in captions])
    by_size = sorted((text for text in items if items[text]), key=lambda text: len(items[text]))
    return sorted(by_size, key=lambda text: -sets.mean_f1(items[text]))[:count] or [FALLBACK_CAPTION]


def blind_captions(captions: Sequence[str], panel: Panel) -> Mapping[str, str]:
    """For each of the panel's metrics, the best on these captions of `blind_words` and the typical ones."""
    words = blind_words(captions)
    if panel.names == ["rouge1"]:
        return {"rouge1": words}
    offered, few = [words, *typical_captions(captions, _SHORTLIST)], _some(captions, _TO_COMPARE)
    panel.weigh_by(few)
    scores = [panel([text] * len(few), few) for text in offered]
    best = {name: offered[np.argmax([each[name].mean() for each in scores])] for name in panel.names}
    return best | {"rouge1": words}
