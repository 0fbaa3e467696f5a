"""Joins the submitted steps' rows into a record for each image."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from raycap.concepts.matrices import widened
from raycap.concepts.votes import blend
from raycap.corpus.submissions import FALLBACK_CAPTION, caption_of, concepts_of
from raycap.job.graph import Graph
from raycap.records import Candidate, Concept, Record
from raycap.steps.core.contract import Facts, Node
from raycap.steps.core.probabilities import Probabilities, columns_of, mean_scores, scores_behind

NO_CAPTION = f"The model wrote nothing, so the caption is '{FALLBACK_CAPTION}'"
CUT = "The caption reached max_tokens, and was cut off"
UNFAMILIAR = "It is unlike the training images, so its predictions may mean nothing"
FEW_LABELS = 100
"""Up to this many, every label's probability is given without being asked for."""


def add_probabilities(graph: Graph, all_probabilities: bool = False) -> list[Node]:
    """The steps of a pinned graph whose rows must be stored for the records to have probabilities.

    Those are the submitted concepts' scores. If they have many labels, and not all are asked for, a step is
    added in their place that keeps the chosen concepts' alone.
    """
    if not (concepts := graph.submitted.get("concepts")):
        return []
    fits = (node.fit.facts for node in concepts.lineage() if node.fitted and node.step.learns == "concepts")
    labels = {label for facts in fits for label in facts.get("vocabulary", ())}
    if not (scores := scores_behind(concepts)) or all_probabilities or len(labels) <= FEW_LABELS:
        return scores
    added = Probabilities.of(concepts, scores)
    graph.nodes[added.name] = added
    return [added]


class Recorder:
    def __init__(
        self,
        graph: Graph,
        names: Mapping[str, str],
        facts: Callable[[Node], Facts],
        all_probabilities: bool = False,
    ) -> None:
        self.names = names
        self.captions, self.concepts = graph.submitted.get("captions"), graph.submitted.get("concepts")
        self.embedded, self.familiar = graph.embedded, graph.familiar
        self.textures = graph.textures if graph.familiar else None
        self.looked_up = next(
            (each for each in graph.nodes.values() if each.step.yields == "probabilities"), None
        )
        self.scores = scores_behind(self.concepts) if self.concepts and not self.looked_up else []
        self.columns = [columns_of(facts(node)["vocabulary"]) for node in self.scores]
        labels = sorted(set().union(*self.columns))
        self.labels = labels if all_probabilities or len(labels) <= FEW_LABELS else []
        """Those whose probability is given for every image."""

    @property
    def nodes(self) -> list[Node]:
        """Those whose rows a record is made of."""
        read = self.captions, self.concepts, self.embedded, self.looked_up, *self.scores, self.textures
        return [node for node in read if node]

    def record(self, key: str, rows: Mapping[Node, Any], warnings: Sequence[str] = ()) -> Record:
        """`rows` has this image's row in each of `nodes`."""
        if self.embedded:
            return Record(key, warnings=list(warnings), embedding=rows[self.embedded].tolist())
        cuis = concepts_of(rows[self.concepts]) if self.concepts else []
        pairs = zip(cuis, self._probabilities(cuis, rows), strict=True)
        concepts = [Concept(cui, self.names.get(cui), probability) for cui, probability in pairs]
        is_odd = self.familiar.flags(rows[self.textures]) if self.familiar and self.textures else None
        notes = [*warnings, *[UNFAMILIAR] * bool(is_odd)]
        if not self.captions:
            return Record(key, concepts=concepts, warnings=notes, unfamiliar=is_odd)
        candidates = [
            each if isinstance(each, Candidate) else Candidate(each) for each in rows[self.captions]
        ]
        caption = caption_of(candidates)
        notes += [NO_CAPTION] * (caption == FALLBACK_CAPTION)
        notes += [CUT for each in candidates[:1] if each.is_cut]
        return Record(key, caption, candidates, concepts, notes, unfamiliar=is_odd)

    def all_probabilities(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        """Images x `labels`, from the same images' rows in each of `scores`. A vote has its members' mean."""
        pairs = zip(scores, self.columns, strict=True)
        return blend([widened(rows, list(own), self.labels) for rows, own in pairs], [1] * len(scores))

    def _probabilities(self, cuis: list[str], rows: Mapping[Node, Any]) -> list[float | None]:
        if self.looked_up:
            return list(map(float, rows[self.looked_up]))
        scores = [rows[node] for node in self.scores]
        return [*mean_scores(cuis, self.columns, scores)] if scores else [None] * len(cuis)
