"""What the corpus's tables say: its splits, the long tail of its concepts, and its captions' lengths."""

from collections import Counter
from itertools import chain
from typing import NamedTuple

import numpy as np

from raycap.corpus.corpus import Corpus, Split
from raycap.report.render.charts import Axis, Chart, Series, chart

_COMMONEST = 10
_RARE_SHARE = 0.01


class SplitRow(NamedTuple):
    name: str
    images: int
    distinct_concepts: int | None
    concepts_per_image: float | None
    median_words: float | None


class Statistics(NamedTuple):
    splits: list[SplitRow]
    charts: list[Chart]
    commonest: list[tuple[str, float]]
    """Concepts, each with the share of images that have it."""

    @property
    def images(self) -> int:
        return sum(split.images for split in self.splits)


def statistics(corpus: Corpus, is_final_fit: bool) -> Statistics:
    """The plots describe the first split that has such labels, which is train wherever there is one."""
    charts, commonest = [], []
    tagged = next(((name, each.concepts) for name, each in corpus.splits.items() if each.concepts), None)
    if tagged and (counts := Counter(chain.from_iterable(tagged[1].values()))):
        charts.append(_long_tail(tagged[0], counts, len(tagged[1])))
        commonest = [
            (corpus.names.get(cui, cui), count / len(tagged[1]))
            for cui, count in counts.most_common(_COMMONEST)
        ]
    words = {name: _words(split) for name, split in corpus.splits.items()}
    if captioned := next((name for name, lengths in words.items() if len(lengths)), None):
        charts.append(_lengths(captioned, words[captioned]))
    # A final fit's train split holds the validation images too.
    apart = {name: split for name, split in corpus.splits.items() if not (is_final_fit and name == "valid")}
    return Statistics([_row(name, split, words[name]) for name, split in apart.items()], charts, commonest)


def _words(split: Split) -> np.ndarray:
    return np.array([len(text.split()) for text in (split.captions or {}).values()])


def _row(name: str, split: Split, words: np.ndarray) -> SplitRow:
    concepts = list((split.concepts or {}).values())
    return SplitRow(
        name,
        len(split.ids),
        len(set(chain.from_iterable(concepts))) if concepts else None,
        sum(map(len, concepts)) / len(concepts) if concepts else None,
        float(np.median(words)) if len(words) else None,
    )


def _long_tail(split: str, counts: Counter[str], images: int) -> Chart:
    ranked = np.sort(list(counts.values()))[::-1]
    rare = int((ranked < _RARE_SHARE * images).sum())
    note = f"In {split}, {rare:,} of {len(ranked):,} concepts are on under {_RARE_SHARE:.0%} of images."
    if len(ranked) > _COMMONEST:
        note += f" The {_COMMONEST} commonest make {ranked[:_COMMONEST].sum() / ranked.sum():.0%} of labels."
    return chart(
        "The concepts' long tail",
        [Series("", np.arange(1, len(ranked) + 1), ranked, "joined" if len(ranked) <= 40 else "line")],
        Axis("concept, by rank", log=len(ranked) > 100, whole=True),
        Axis("images", log=True, whole=True),
        note,
    )


def _lengths(split: str, words: np.ndarray) -> Chart:
    last = int(np.ceil(np.quantile(words, 0.99)))
    width = last // 40 + 1
    edges = np.arange(0, last + width + 1, width) - 0.5
    note = f"In {split}, the median is {np.median(words):g} words and the longest has {words.max():,}."
    if beyond := int((words > edges[-1]).sum()):
        note += f" The plot leaves out the longest {beyond:,}."
    return chart(
        "Caption lengths",
        [Series("", edges, np.histogram(words, edges)[0], "bars")],
        Axis("words", whole=True),
        Axis("captions", whole=True),
        note,
    )
