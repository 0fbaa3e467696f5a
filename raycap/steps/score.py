"""Scores a step's predictions. A job gets one of these for each step that yields concepts or captions."""

from collections.abc import Sequence
from typing import Annotated, Any, cast

import numpy as np

from raycap.corpus.submissions import caption_of, concepts_of
from raycap.corpus.tables import Task
from raycap.metrics.intervals import bootstrap_interval
from raycap.metrics.scoring import means, metrics_for, per_image
from raycap.steps.base import Facts, Input, Node, Step
from raycap.steps.context import Context
from raycap.store.shards import parquet_bytes, read_all

PER_IMAGE = "per_image.parquet"


def task_of(node: Node) -> Task:
    return cast(Task, node.step.yields)


def predictions_of(node: Node, split: str) -> dict[str, list[str]]:
    return dict(zip(*read_all(node.shards(split)), strict=True))


class Score(Step):
    """The one step whose `apply` sees labels. Nothing can take it as an input."""

    kind = "score"
    yields = "metrics"

    predictions: Annotated[str, Input("concepts", "captions")]

    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        return {split: self._score(context, split) for split in splits}

    def _score(self, context: Context, split: str) -> Facts:
        source = context.node.input("predictions")
        task, manual = task_of(source), context.corpus.splits[split].manual
        gold, stored = context.corpus.labels(split, task), predictions_of(source, split)
        submitted: Any = concepts_of if task == "concepts" else caption_of
        predicted = {key: submitted(stored.get(key)) for key in gold}
        names = metrics_for(task, manual is not None)
        scores = per_image(names, predicted, gold, manual)
        context.node.rows[split].write(PER_IMAGE, parquet_bytes({"ID": list(gold), **scores}))

        # A control: every image gets another image's prediction, as if the images had been shuffled.
        order = np.random.default_rng(0).permutation(sorted(gold)).tolist()
        shuffled = {key: predicted[other] for key, other in zip(order, order[1:] + order[:1], strict=True)}
        scores[f"{names[0]}_shuffled"] = per_image(names[:1], shuffled, gold)[names[0]]
        metrics = means(scores)
        if task == "concepts":
            metrics["distinct_concepts"] = len({cui for cuis in predicted.values() for cui in cuis})
            metrics["concepts_per_image"] = sum(map(len, predicted.values())) / len(predicted)
        return {"metrics": metrics, "intervals": {name: bootstrap_interval(scores[name]) for name in names}}
