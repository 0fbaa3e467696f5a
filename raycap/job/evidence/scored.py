"""One step's predictions for one split, beside their gold, scores and patients."""

from typing import Any, NamedTuple

import numpy as np

from raycap.corpus.corpus import Corpus
from raycap.job.evidence.patients import patients_of
from raycap.metrics.by_label import Columns
from raycap.metrics.registry import of_labels_in, pooled_in
from raycap.metrics.scoring import as_submitted
from raycap.steps.core.contract import Node
from raycap.steps.core.scoring import per_image_scores, score_columns


class Scored(NamedTuple):
    """Everything is in the order of `ids`."""

    ids: list[str]
    predicted: list[Any]
    gold: list[Any]
    scores: dict[str, np.ndarray]
    """By metric."""
    columns: Columns | None
    """By label, the scores that the concepts were chosen by."""
    patients: np.ndarray | None
    has_labels: bool
    """Whether it is scored label by label."""

    @staticmethod
    def of(scorer: Node, corpus: Corpus, split: str, has_labels: bool) -> "Scored":
        node, result = scorer.input("predictions"), scorer.rows[split]
        (ids, scores), labels = per_image_scores(result), dict(corpus.labels(split, node.task).items())
        gold = {key: labels[key] for key in ids}
        return Scored(
            ids,
            list(as_submitted(node.task, ids, node.predictions(split)).values()),
            list(gold.values()),
            scores,
            score_columns(node, split, gold) if has_labels else None,
            patients_of(corpus.splits[split], ids),
            has_labels,
        )

    def part(self, rows: list[int]) -> "Scored":
        """These rows as a split of their own: a metric of a whole split, such as an AUROC, is taken anew."""
        ids, predicted, gold = ([each[row] for row in rows] for each in (self.ids, self.predicted, self.gold))
        scores = {name: each[rows] for name, each in self.scores.items()}
        columns = self.columns and {label: each[rows] for label, each in self.columns.items()}
        for pooled in pooled_in(self.scores):
            scores[pooled.name] = pooled.shares(predicted, gold)
        for metric in of_labels_in(self.scores):
            scores[metric.name] = metric.shares((columns or {}) if metric.ranks else predicted, gold)
        patients = None if self.patients is None else np.unique(self.patients[rows], return_inverse=True)[1]
        return Scored(ids, predicted, gold, scores, columns, patients, self.has_labels)
