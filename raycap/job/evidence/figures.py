"""Adds the evidence to metrics.json."""

from typing import Any

from raycap.corpus.corpus import Corpus
from raycap.job.evidence.patients import SIZES, patients_of, sizes_of
from raycap.job.evidence.scored import Scored
from raycap.job.evidence.subgroups import Subgroups, scores_of
from raycap.job.graph import Graph
from raycap.metrics.by_label import label_table
from raycap.metrics.operating_points import CURVES, auroc_intervals, operating_points
from raycap.metrics.scoring import interval_of
from raycap.steps.core.contract import Node
from raycap.steps.core.scoring import per_image_scores


def intervals_of(scorer: Node, corpus: Corpus, split: str) -> dict[str, list[float] | None]:
    """The stored intervals are by image, which is right only if no patient has two."""
    result, own = scorer.rows[split], corpus.splits[split]
    if own.patients and len(set(own.patients.values())) < len(own.patients):
        ids, scores = per_image_scores(result)
        if (patients := patients_of(own, ids)) is not None:
            return {name: interval_of(name, scores[name], patients) for name in result.facts["intervals"]}
    return dict(result.facts["intervals"])


def evidence_of(graph: Graph, corpus: Corpus, subgroups: Subgroups | None, by_label: bool) -> dict[str, Any]:
    """The keys `sizes`, `labels`, `operating_points` and `subgroups`, which are of the submitted steps.

    With `by_label`, CUIs get their own figures even if the job does not score them one by one.
    """
    found: dict[str, Any] = {SIZES: sizes_of(corpus)}
    divided = []
    for scorer in (graph.scorers[node.name] for node in graph.submitted.values()):
        for split, result in scorer.rows.items():
            is_divided = subgroups is not None and split == subgroups.split
            has_labels = "labels" in result.facts or (by_label and _has_few_labels(scorer, corpus, split))
            if has_labels or is_divided:
                scored = Scored.of(scorer, corpus, split, has_labels)
                divided += [scored] * is_divided
                if has_labels:
                    found.setdefault("labels", {})[split] = _by_patient(result.facts.get("labels"), scored)
                    found.setdefault("operating_points", {})[split] = operating_points(
                        scored.predicted, scored.gold, scored.columns, scored.patients
                    )
    if subgroups and divided:
        found |= {"subgroups": scores_of(subgroups, corpus, divided), "subgroups_of": subgroups.split}
    return found


def _has_few_labels(scorer: Node, corpus: Corpus, split: str) -> bool:
    if scorer.input("predictions").task != "concepts":
        return False
    return len({label for labels in corpus.labels(split, "concepts").values() for label in labels}) <= CURVES


def _by_patient(stored: dict[str, dict[str, Any]] | None, scored: Scored) -> dict[str, dict[str, Any]]:
    table = stored or label_table(scored.predicted, scored.gold, scored.columns)
    if scored.patients is None or not scored.columns:
        return table
    intervals = auroc_intervals(scored.columns, scored.gold, scored.patients)
    return {label: figures | {"auroc_interval": intervals.get(label)} for label, figures in table.items()}
