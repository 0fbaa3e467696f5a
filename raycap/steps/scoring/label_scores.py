"""The scores by which a step chose its concepts, for the metrics that rank images."""

from collections.abc import Sequence

import numpy as np

from raycap.metrics.by_label import Columns
from raycap.steps.core.contract import Node
from raycap.steps.core.probabilities import scores_behind


def score_columns(concepts: Node, split: str, ids: Sequence[str]) -> Columns | None:
    """None if no scores lie behind them. A vote's are its members' mean, and an unread image ranks last."""
    if not (sources := scores_behind(concepts)):
        return None
    place = {key: row for row, key in enumerate(ids)}
    labels = dict.fromkeys(label for source in sources for label in source.vocabulary(split))
    column = {label: at for at, label in enumerate(labels)}
    total, counts = np.zeros((len(ids), len(column))), np.zeros(len(ids), int)
    for source in sources:
        columns = [column[label] for label in source.vocabulary(split)]
        for shard in source.shards(split):
            rows = shard.read()
            if kept := [key for key in rows.ids if key in place]:
                total[np.ix_(at := [place[key] for key in kept], columns)] += rows.take(kept).values
                counts[at] += 1
    total[counts < len(sources)] = -np.inf
    return dict(zip(column, total.T, strict=True))
