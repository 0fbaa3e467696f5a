"""Gives a step the caption metrics that it names, with their models."""

from collections.abc import Mapping, Sequence
from typing import Any

from raycap.corpus.corpus import Corpus
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.metrics.findings.labels import findings_among
from raycap.metrics.panel import PanelRecipe
from raycap.metrics.registry import (
    code_for,
    model_fields_of,
    models_for,
    needs_concept_names,
    needs_findings,
    needs_references,
    pooled_in,
    require_caption_metrics,
)
from raycap.metrics.settings import MetricModels
from raycap.models import kinds
from raycap.models.configs import parameters_of
from raycap.pretrained import Source
from raycap.sizing import memory
from raycap.sizing.memory import Estimate, Memory
from raycap.sizing.sizes import Sizes
from raycap.steps.core.contract import Node, Step

MODEL_PREFIX = "metric_models."
_KINDS = {"bertscore": kinds.TEXT, "bertscore_open": kinds.TEXT, "nli_consistency": kinds.ENTAILMENT}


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
        self.require_tables()
        others, names = super().also_reads(corpus), self.names_read(corpus)
        return [others, names] if names else others

    def require_tables(self) -> None:
        """While the job is planned, so that hours of training do not end in this refusal."""
        if "alignscore" in model_fields_of(self.metric_names()):
            from raycap.metrics.model_based.sentences import evaluators_splitter

            evaluators_splitter()

    def concept_names(self, corpus: Corpus) -> list[str]:
        """Empty unless a metric reads them."""
        if not needs_concept_names(self.metric_names()):
            return []
        if not corpus.names:
            raise InputError(
                f"name_f1 needs the concepts' names, and {corpus.address} has no cui_mapping.csv."
            )
        return sorted(set(corpus.names.values()))

    def findings(self, corpus: Corpus) -> list[str]:
        """Empty unless a metric reads them."""
        if not needs_findings(self.metric_names()):
            return []
        if not (findings := findings_among(corpus.names)):
            raise InputError(
                f"findings_f1 needs labels that are findings, and {corpus.address} has none. Add a column of "
                "labels, or a cui_mapping.csv that names the findings."
            )
        return findings

    def names_read(self, corpus: Corpus) -> list[Any]:
        """For a fingerprint."""
        findings = self.findings(corpus)
        return [*self.concept_names(corpus), *([findings] if findings else [])]

    def panel(
        self,
        node: Node,
        references: Sequence[str],
        concept_names: Sequence[str] = (),
        findings: Sequence[str] = (),
    ) -> PanelRecipe:
        """Call it on the driver, and its result on the worker. `references` are for `Panel.weigh_by`."""
        names = list(self.metric_names())
        return PanelRecipe(
            names,
            {field: node.models[MODEL_PREFIX + field] for field in models_for(names, self.metric_models)},
            self.metric_models.bertscore_open_layer,
            list(references) if needs_references(names) else (),
            concept_names,
            findings,
        )

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate | None:
        models = metric_models(node, placement, sizes)
        return memory.process(placement) + memory.on_device(models, placement) if models.total else None

    def model_kinds(self, models: Mapping[str, Source]) -> dict[str, kinds.ModelKind]:
        return {
            MODEL_PREFIX + field: kind for field, kind in _KINDS.items() if MODEL_PREFIX + field in models
        }


def metric_models(node: Node, placement: Placement, sizes: Sizes) -> Memory:
    """They run in fp32. Any that are missing are left out, so that the rest still counts."""
    sources = {
        source
        for setting, source in sizes.models[node.name].items()
        if setting.startswith(MODEL_PREFIX) and not setting.endswith("_tokenizer")
    }
    held = 4 * sum(map(parameters_of, sources))
    return Memory(held, held / 4) if placement.gpus else Memory(0, held / 4, held)
