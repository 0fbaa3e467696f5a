"""Scores a step's predictions. A job gets one of these for each step that yields concepts or captions."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from raycap.corpus.corpus import Corpus
from raycap.corpus.tables.concept_cells import has_names
from raycap.corpus.tables.labels import Task
from raycap.engine.resources import Resources, Work
from raycap.metrics.by_label import label_table
from raycap.metrics.metric import Mean, Pooled
from raycap.metrics.panel import with_means
from raycap.metrics.registry import METRICS, needs_models, pooled_in
from raycap.metrics.scoring import as_submitted, interval_of, label_metrics, means, metrics_for, per_image
from raycap.settings import SPEED_ONLY
from raycap.steps.core.contract import Context, Facts, Input, Node
from raycap.steps.core.scoring import PER_IMAGE, score_columns
from raycap.steps.scoring.metric_settings import Measured
from raycap.steps.scoring.score_on_actors import score_on_pool
from raycap.steps.scoring.wrong_scores import SENTENCE_SPLITTER, UNKNOWN_LABELS
from raycap.store.shards import parquet_bytes

Scores = dict[str, np.ndarray]


class Score(Measured):
    """The one step whose `apply` sees labels. Nothing can take it as an input."""

    kind = "score"
    yields = "metrics"
    corrections = (UNKNOWN_LABELS, SENTENCE_SPLITTER)

    predictions: Annotated[str, Input("concepts", "captions")]
    """The step whose concepts or captions are scored."""
    metrics: list[str] = Field(default_factory=list)
    """Caption metrics beside those that are always scored."""
    by_label: bool = False
    """Whether CUIs are scored label by label too, as labels with names always are."""
    resources: Annotated[Resources, SPEED_ONLY] = Resources()
    """The actors for metrics that need a model."""

    def metric_names(self) -> Sequence[str]:
        """Means and metrics of the whole split are taken afterwards, on the driver."""
        return [name for name in self.metrics if not isinstance(METRICS.get(name), Mean | Pooled)]

    def needs(self) -> tuple[Work, Resources] | None:
        return ("inference", self.resources) if needs_models(self.metrics) else None

    def labels_read(self, node: Node) -> Task:
        return node.input("predictions").task

    def may_import_torch(self) -> bool:
        return bool(self.metrics)

    def rows_also_read(self, node: Node, corpus: Corpus, split: str) -> Any:
        self.require_tables()
        return self.names_read(corpus) or None

    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        predicted = {split: _submitted(context, split) for split in splits}
        further = self._further(context, predicted) if self.metrics else {}
        return {
            split: self._score(context, split, predicted[split], further.get(split, {})) for split in splits
        }

    def _further(self, context: Context, predicted: dict[str, dict[str, str]]) -> dict[str, Scores]:
        recipe = self.panel(
            context.node, (), self.concept_names(context.corpus), self.findings(context.corpus)
        )
        if self.needs():
            return score_on_pool(context, recipe, predicted)
        panel, scores = recipe(), {}
        for split, captions in predicted.items():
            panel.weigh_by(gold := list(context.corpus.labels(split, "captions").values()))
            scores[split] = panel(list(captions.values()), gold)
        return scores

    def _score(self, context: Context, split: str, predicted: dict[str, Any], further: Scores) -> Facts:
        task, manual = context.node.input("predictions").task, context.corpus.splits[split].manual
        # A column would build its values anew for each of the passes below.
        gold = dict(context.corpus.labels(split, task).items())
        always = metrics_for(task, manual is not None)
        columns, facts = None, {}
        if task == "concepts" and (self.by_label or has_names(gold.values())):
            columns = score_columns(context.node.input("predictions"), split, gold)
            always += label_metrics(has_scores=columns is not None)
            facts["labels"] = label_table([*predicted.values()], [*gold.values()], columns)
        names = [*always, *self.metrics]
        pooled = {
            each.name: each.shares([*predicted.values()], [*gold.values()]) for each in pooled_in(names)
        }
        scores = with_means(names, per_image(always, predicted, gold, manual, columns) | further | pooled)
        context.node.rows[split].write(PER_IMAGE, parquet_bytes({"ID": list(gold), **scores}))

        # A control: every image gets another image's prediction, as if the images had been shuffled.
        order = np.random.default_rng(0).permutation(sorted(gold)).tolist()
        shuffled = {key: predicted[other] for key, other in zip(order, order[1:] + order[:1], strict=True)}
        scores[f"{names[0]}_shuffled"] = per_image(names[:1], shuffled, gold)[names[0]]
        metrics = means(scores)
        if task == "concepts":
            metrics["distinct_concepts"] = len({cui for cuis in predicted.values() for cui in cuis})
            metrics["concepts_per_image"] = sum(map(len, predicted.values())) / len(predicted)
        intervals = {name: interval_of(name, scores[name]) for name in names}
        return {"metrics": metrics, "intervals": intervals, **facts}


def _submitted(context: Context, split: str) -> dict[str, Any]:
    """What a submission would say of each labelled image, in the gold table's order."""
    source = context.node.input("predictions")
    return as_submitted(source.task, context.corpus.labels(split, source.task), source.predictions(split))
