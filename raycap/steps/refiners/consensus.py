"""`consensus`: puts first the candidate caption that agrees best with the others.

A text that comes twice counts twice, and ties keep their order. `splice` pairs up to 48 sentences, and a pair
can join findings that contradict each other. The job's own `metric_models` does not reach this step.
"""

import json
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from raycap.corpus.corpus import Corpus
from raycap.corpus.submissions import FALLBACK_CAPTION
from raycap.engine.resources import Placement, Resources, Work
from raycap.errors import InputError
from raycap.metrics.consensus import by_consensus, spliced
from raycap.metrics.panel import PanelRecipe
from raycap.metrics.registry import (
    needs_concept_names,
    needs_findings,
    needs_images,
    needs_models,
    needs_references,
)
from raycap.retrieval.neighbours import neighbours_in
from raycap.settings import Precision
from raycap.steps.core.contract import Context, Facts, Input, Node
from raycap.steps.core.inference import InferenceStep, worker_device
from raycap.steps.core.stage import Compute, Site, Stage
from raycap.steps.scoring.metric_settings import Measured

_TEXTS = "texts.json"


class Consensus(InferenceStep, Measured):
    kind = "consensus"
    yields = "captions"

    of: Annotated[list[str], Input("captions", "neighbours")] = Field(min_length=1)
    """The steps whose captions, or whose neighbours' captions, are the candidates."""
    against: Annotated[list[str] | None, Input("captions", "neighbours")] = Field(None, min_length=1)
    """The steps whose captions each candidate is scored against. By default, the other candidates."""
    splice: bool = False
    """Also offer each sentence of the candidates alone, and every pair of those. It needs `against`."""
    metric: str = "rouge1"
    """The caption metric that measures agreement. It must need no image."""
    precision: Precision = "fp32"
    """The number format of the metric's model, if it has one."""
    most: int | None = Field(None, ge=1)
    """How many candidates to keep, best first. By default, all."""

    def metric_names(self) -> Sequence[str]:
        return [self.metric]

    def check(self, node: Node) -> None:
        super().check(node)
        if needs_images([self.metric]):
            raise InputError(f"{self.metric} needs the image, and consensus compares texts. Use `rerank`.")
        if self.splice and not self.against:
            raise InputError("`splice` needs `against`, or each caption would vote for its own sentences")

    def needs(self) -> tuple[Work, Resources]:
        return "inference" if needs_models([self.metric]) else "tasks", self.resources

    @property
    def fits(self) -> bool:
        return any(needs([self.metric]) for needs in (needs_references, needs_concept_names, needs_findings))

    def also_reads(self, corpus: Corpus) -> Any:
        """The training captions, for BERTScore's IDF, and the concepts' names."""
        weighs = needs_references([self.metric]) and "train" in corpus.splits
        captions = (corpus.splits["train"].captions or {}) if weighs else {}
        texts = {"references": sorted(captions.values()), "concept_names": self.concept_names(corpus)}
        return texts | ({"findings": findings} if (findings := self.findings(corpus)) else {})

    def fit(self, context: Context) -> Facts:
        """Keeps what the metric takes from the corpus, so that `predict` needs none."""
        context.node.fit.write(_TEXTS, json.dumps(self.also_reads(context.corpus)).encode())
        return {}

    def stage(self, site: Site) -> Stage:
        node = site.node
        texts = json.loads(node.fit.read(_TEXTS)) if self.fits else {"references": (), "concept_names": ()}
        inputs = [*node.inputs["of"], *node.inputs.get("against", ())]
        retrieved = [each.step.yields == "neighbours" for each in inputs]
        load = partial(
            self._load, self.panel(node, **texts), retrieved, len(node.inputs["of"]), site.placement
        )
        return Stage(inputs, load, self.batch(site.placement, 16) if needs_models([self.metric]) else None)

    def _load(
        self, recipe: PanelRecipe, retrieved: list[bool], offered: int, placement: Placement
    ) -> Compute:
        panel = recipe(worker_device(placement, self.precision) if needs_models([self.metric]) else None)

        def choose(*rows: list[str]) -> list[str]:
            texts = [
                [each.caption for each in neighbours_in(row)] if is_retrieved else row
                for row, is_retrieved in zip(rows, retrieved, strict=True)
            ]
            candidates = [text for row in texts[:offered] for text in row]
            references = [text for row in texts[offered:] for text in row] if self.against else None
            if self.splice:
                candidates = spliced(candidates)
            ranked = by_consensus(candidates, references, lambda *sides: panel.table(*sides)[self.metric])
            return ranked[: self.most] or [FALLBACK_CAPTION]

        return lambda ids, *inputs: list(map(choose, *inputs))
