"""Gives a step the caption metrics that it names, with their models."""

from collections.abc import Sequence
from typing import Any

from raycap.corpus.corpus import Corpus
from raycap.errors import InputError
from raycap.metrics.panel import PanelRecipe
from raycap.metrics.registry import (
    code_for,
    models_for,
    needs_concept_names,
    needs_references,
    pooled_in,
    require_caption_metrics,
)
from raycap.metrics.settings import MetricModels
from raycap.steps.core.contract import Node, Step

MODEL_PREFIX = "metric_models."


class Measured(Step):
    metric_models: MetricModels = MetricModels()
    """The model behind each metric that needs one."""

    def metric_names(self) -> Sequence[str]:
        raise NotImplementedError

    def check(self, node: Node) -> None:
        super().check(node)
        require_caption_metrics(self.metric_names(), self.metric_models)
        for each in pooled_in(self.metric_names()):
            raise InputError(f"{each.name} scores a whole split. For single captions, use {each.for_one}")

    def own_code(self) -> dict[str, str]:
        return super().own_code() | (code_for(self.metric_names()) if self.applies else {})

    def training_code(self) -> dict[str, str]:
        return super().training_code() | code_for(self.metric_names())

    def model_names(self) -> dict[str, str]:
        needed = models_for(self.metric_names(), self.metric_models)
        return super().model_names() | {MODEL_PREFIX + field: name for field, name in needed.items()}

    def still_reads(self, name: str) -> bool:
        return self.applies if name.startswith(MODEL_PREFIX) else super().still_reads(name)

    def also_reads(self, corpus: Corpus) -> Any:
        others, names = super().also_reads(corpus), self.concept_names(corpus)
        return [others, names] if names else others

    def concept_names(self, corpus: Corpus) -> list[str]:
        """Empty unless a metric reads them."""
        if not needs_concept_names(self.metric_names()):
            return []
        if not corpus.names:
            raise InputError(
                f"name_f1 needs the concepts' names, and {corpus.address} has no cui_mapping.csv."
            )
        return sorted(set(corpus.names.values()))

    def panel(self, node: Node, references: Sequence[str], concept_names: Sequence[str] = ()) -> PanelRecipe:
        """Call it on the driver, and its result on the worker. `references` are for `Panel.weigh_by`."""
        names = list(self.metric_names())
        return PanelRecipe(
            names,
            {field: node.models[MODEL_PREFIX + field] for field in models_for(names, self.metric_models)},
            self.metric_models.bertscore_open_layer,
            list(references) if needs_references(names) else (),
            concept_names,
        )
