"""Sets a run's scores beside the blind baselines, and says which splits were chosen on.

It works from the stored predictions and is itself no result, so any finished run gets it at no cost in steps.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from raycap.corpus.columnar.arrays import batches
from raycap.corpus.corpus import Corpus, Split
from raycap.corpus.tables.labels import Task
from raycap.job.evidence.patients import patients_of
from raycap.job.graph import TASKS, Graph
from raycap.metrics.by_label import ranked_in
from raycap.metrics.controls.blind import blind_captions, blind_concepts, blind_labels
from raycap.metrics.findings.labels import findings_among
from raycap.metrics.intervals import bootstrap_interval
from raycap.metrics.panel import PanelRecipe
from raycap.metrics.registry import IMAGE_GAIN, is_built_on_words
from raycap.metrics.scoring import as_submitted, interval_of, label_metrics, means, metrics_for, per_image
from raycap.steps.core.contract import Node
from raycap.steps.core.scoring import per_image_scores
from raycap.steps.core.training import TrainingStep

SWEEP = "the sweep"
"""How `chosen_on` names a sweep. No step's name has a space."""

Scores = dict[str, np.ndarray]
Swept = dict[str, list[str]]
"""A job's `swept`."""


def swept(document: Mapping[str, Any], summary: Mapping[str, Any] | None) -> Swept:
    """What the job says of the sweeps that chose it, and what the summary of one that it has won adds."""
    found = dict(document.get("swept", {}))
    if summary:
        steps = {summary["maximize"].partition(".")[0], *summary.get("varied", ())}
        found[summary["split"]] = sorted(steps.union(found.get(summary["split"], ())))
    return found


def controls_of(
    graph: Graph, corpus: Corpus, sweep: Swept, fitted: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """The keys `blind`, `controls` and `chosen_on` of metrics.json.

    `fitted` is the `blind` of another run, whose predictions are then used, since this corpus has no train.
    """
    blind, controls, chosen = {}, {}, {}
    for task in TASKS:
        scorers = {name: each for name, each in graph.scorers.items() if graph.nodes[name].task == task}
        baseline: dict[str, Scores] = {}
        if any(each.rows for each in scorers.values()):
            given = (fitted or {}).get(task, {}).get("predictions")
            predictions, baseline = _blind(task, corpus, list(scorers.values()), _ranked(graph), given)
            if predictions:
                blind[task] = {"predictions": predictions} | _by_split(task, corpus, baseline)
        for name, scorer in scorers.items():
            node = graph.nodes[name]
            controls[name] = {
                split: _controls(scorer, corpus, split, baseline.get(split)) for split in scorer.rows
            }
            if marks := {split: by for split in scorer.rows if (by := _choosers(node, split, sweep))}:
                chosen[name] = marks
    return {"blind": blind, "controls": controls, "chosen_on": chosen}


def _ranked(graph: Graph) -> dict[str, list[str]]:
    """By split, the labels that the submitted step's AUROC is averaged over, and so the baseline's too."""
    scored = graph.scorers[tagger.name].rows if (tagger := graph.submitted.get("concepts")) else {}
    return {split: ranked_in(rows.facts.get("labels", {})) for split, rows in scored.items()}


def _blind(
    task: Task,
    corpus: Corpus,
    scorers: list[Node],
    ranked: Mapping[str, list[str]],
    given: Mapping[str, Any] | None,
) -> tuple[dict[str, Any], dict[str, Scores]]:
    """Each metric's blind prediction, and by split each image's scores."""
    train = corpus.splits.get("train") or Split([], {})
    if not (labels := train.labels(task) or {}) and not given:
        return {}, {}
    ordered, scores = [labels[key] for key in sorted(labels)], {}
    splits = [split for split in corpus.splits if any(split in each.rows for each in scorers)]
    if task == "concepts":
        manuals = [train.manual[key] for key in sorted(train.manual or ()) if train.manual]
        sets = dict(given or blind_concepts(ordered, manuals))
        results = [result for each in scorers for result in each.rows.values()]
        further = [
            name for name in label_metrics(True) if any(name in each.facts["metrics"] for each in results)
        ]
        sets |= blind_labels(ordered) if further and not given else {}
        for split in splits:
            gold, manual = dict(corpus.labels(split, task).items()), corpus.splits[split].manual
            known = ranked.get(split) or {label for each in gold.values() for label in each if further}
            ties = dict.fromkeys(known, np.zeros(len(gold)))
            scores[split] = {
                name: per_image([name], dict.fromkeys(gold, sets.get(name, [])), gold, manual, ties)[name]
                for name in [*metrics_for(task, manual is not None), *further]
                if not given or name in given or name not in label_metrics(False)
            }
        return {name: sets[name] for each in scores.values() for name in each if name in sets}, scores
    measured = next(result for each in scorers for result in each.rows.values()).facts["metrics"]
    panel = PanelRecipe(
        list(filter(is_built_on_words, measured)),
        concept_names=list(corpus.names.values()),
        findings=findings_among(corpus.names),
    )()
    texts = dict(given or blind_captions(ordered, panel))
    texts = {name: text for name, text in texts.items() if name in panel.names}
    for split in splits:
        panel.weigh_by(references := list(corpus.labels(split, task).values()))
        each_text = {text: panel([text] * len(references), references) for text in set(texts.values())}
        scores[split] = {name: each_text[text][name] for name, text in texts.items()}
    return texts, scores


def _by_split(task: Task, corpus: Corpus, scores: Mapping[str, Scores]) -> dict[str, Any]:
    patients = {split: patients_of(corpus.splits[split], corpus.labels(split, task)) for split in scores}
    return {
        "scores": {split: means(each) for split, each in scores.items()},
        "intervals": {
            split: {name: interval_of(name, values, patients[split]) for name, values in each.items()}
            for split, each in scores.items()
        },
    }


def _controls(scorer: Node, corpus: Corpus, split: str, blind: Scores | None) -> dict[str, Any]:
    node = scorer.input("predictions")
    gold, main = corpus.labels(split, node.task), metrics_for(node.task, False)[0]
    scores, shares = {}, {}
    if blind:
        ids, stored = per_image_scores(scorer.rows[split])
        own = dict(zip(ids, stored[main], strict=True))
        scores["over_blind"] = np.array([own[key] for key in gold]) - blind[main]
    if node.task == "captions":
        captions = list(as_submitted(node.task, gold, node.predictions(split)).values())
        scores[IMAGE_GAIN] = _image_gain(captions, list(gold.values()))
        shares["distinct_captions"] = len(set(captions)) / len(captions)
    patients = patients_of(corpus.splits[split], gold)
    intervals = {name: bootstrap_interval(each, patients) for name, each in scores.items()}
    return means(scores) | shares | {"intervals": intervals}


def _image_gain(captions: list[str], references: list[str]) -> np.ndarray:
    """In batches, whose words the scorer then remembers from one of its passes to the next."""
    panel = PanelRecipe([IMAGE_GAIN], references=references)()
    parts = map(panel, batches(captions), batches(references))
    return np.concatenate([each[IMAGE_GAIN] for each in parts])


def _choosers(node: Node, split: str, sweep: Swept) -> list[str]:
    """Whatever looked at this split's labels, to choose something that the node's predictions depend on."""
    steps = [
        each.name
        for each in node.lineage()
        if each.step.fits
        and each.step.learns
        and split in each.step.fit_splits()
        and (not isinstance(each.step, TrainingStep) or each.step.training().heeds_validation())
    ]
    return steps + [SWEEP] * any(each.name in sweep.get(split, ()) for each in node.lineage())
