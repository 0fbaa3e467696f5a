"""Reads back what scoring needs and what it stores: each label's scores, and each image's metrics."""

from collections.abc import Mapping, Sequence

import numpy as np

from raycap.metrics.by_label import Columns
from raycap.steps.core.contract import Node
from raycap.steps.core.probabilities import scores_behind
from raycap.store.results import Result
from raycap.store.shards import parquet_columns

PER_IMAGE = "per_image.parquet"


def per_image_scores(result: Result) -> tuple[list[str], dict[str, np.ndarray]]:
    """The IDs that a scoring step's result holds, and by metric their scores."""
    columns = parquet_columns(result.read(PER_IMAGE))
    return columns.pop("ID"), {name: np.array(values, float) for name, values in columns.items()}


def score_columns(concepts: Node, split: str, gold: Mapping[str, Sequence[str]]) -> Columns | None:
    """The scores by which a step chose its concepts, for the metrics that rank images.

    None if no scores lie behind them. A vote's are its members' mean, and an unread image ranks last.
    A label that no image of the gold has cannot be ranked, and gets no column.
    """
    if not (sources := scores_behind(concepts)):
        return None
    place = {key: row for row, key in enumerate(gold)}
    met = {label for labels in gold.values() for label in labels}
    labels = dict.fromkeys(label for source in sources for label in source.vocabulary(split) if label in met)
    column = {label: at for at, label in enumerate(labels)}
    total, counts = np.zeros((len(gold), len(column))), np.zeros(len(gold), int)
    for source in sources:
        own = {at: column[label] for at, label in enumerate(source.vocabulary(split)) if label in column}
        for shard in source.shards(split):
            rows = shard.read()
            if kept := [key for key in rows.ids if key in place]:
                at = [place[key] for key in kept]
                total[np.ix_(at, [*own.values()])] += rows.take(kept).values[:, [*own]]
                counts[at] += 1
    total[counts < len(sources)] = -np.inf
    return dict(zip(column, total.T / len(sources), strict=True))
