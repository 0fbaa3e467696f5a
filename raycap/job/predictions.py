"""Joins the submitted steps' rows into a record for each image."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raycap.corpus.submissions import FALLBACK_CAPTION, caption_of, concepts_of
from raycap.job.graph import Graph
from raycap.records import Candidate, Concept, Record
from raycap.steps.core.contract import Facts, Node
from raycap.steps.core.probabilities import Probabilities, columns_of, mean_scores, scores_behind

NO_CAPTION = f"The model wrote nothing, so the caption is '{FALLBACK_CAPTION}'"
CUT = "The caption reached max_tokens, and was cut off"


def add_probabilities(graph: Graph) -> list[Node]:
    """Adds the step that saves storing the submitted concepts' scores, if they have any, and returns it."""
    concepts = graph.submitted.get("concepts")
    added = [Probabilities.of(concepts, scores)] if concepts and (scores := scores_behind(concepts)) else []
    graph.nodes |= {node.name: node for node in added}
    return added


class Recorder:
    def __init__(self, graph: Graph, names: Mapping[str, str], facts: Callable[[Node], Facts]) -> None:
        self.names = names
        self.captions, self.concepts = graph.submitted.get("captions"), graph.submitted.get("concepts")
        self.looked_up = next(
            (each for each in graph.nodes.values() if each.step.yields == "probabilities"), None
        )
        self.scores = scores_behind(self.concepts) if self.concepts and not self.looked_up else []
        self.columns = [columns_of(facts(node)["vocabulary"]) for node in self.scores]

    @property
    def nodes(self) -> list[Node]:
        """Those whose rows a record is made of."""
        return [node for node in (self.captions, self.concepts, self.looked_up, *self.scores) if node]

    def record(self, key: str, rows: Mapping[Node, Any], warnings: Sequence[str] = ()) -> Record:
        """`rows` has this image's row in each of `nodes`."""
        cuis = concepts_of(rows[self.concepts]) if self.concepts else []
        pairs = zip(cuis, self._probabilities(cuis, rows), strict=True)
        concepts = [Concept(cui, self.names.get(cui), probability) for cui, probability in pairs]
        if not self.captions:
            return Record(key, concepts=concepts, warnings=list(warnings))
        candidates = [
            each if isinstance(each, Candidate) else Candidate(each) for each in rows[self.captions]
        ]
        caption = caption_of(candidates)
        notes = [*warnings, *[NO_CAPTION] * (caption == FALLBACK_CAPTION)]
        notes += [CUT for each in candidates[:1] if each.is_cut]
        return Record(key, caption, candidates, concepts, notes)

    def _probabilities(self, cuis: list[str], rows: Mapping[Node, Any]) -> list[float | None]:
        if self.looked_up:
            return list(map(float, rows[self.looked_up]))
        scores = [rows[node] for node in self.scores]
        return [*mean_scores(cuis, self.columns, scores)] if scores else [None] * len(cuis)
