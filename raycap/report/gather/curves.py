"""Training curves and threshold plots. Where there are too many, the submitted steps' go first."""

import json
from typing import cast

import numpy as np

from raycap.concepts.matrices import gold_of
from raycap.concepts.thresholds import with_likeliest_on_top
from raycap.job.finished_run import Finished
from raycap.report.render import curves
from raycap.report.render.charts import Chart
from raycap.steps.concepts.threshold import Threshold
from raycap.steps.core.contract import Node
from raycap.training.settings import HISTORY

_TRAINING, _THRESHOLDS = 24, 12
_CELLS = 5_000_000


def _submitted_first(run: Finished) -> list[Node]:
    behind = {each for node in run.graph.submitted.values() for each in node.lineage()}
    return sorted(run.graph.nodes.values(), key=lambda node: node not in behind)


def training_of(run: Finished) -> tuple[list[curves.Training], int]:
    """Also gives the number of steps that train."""
    nodes = [node for node in _submitted_first(run) if node.fitted and node.fitted.exists(HISTORY)]
    return [
        curves.training_summary(
            node.name,
            json.loads(node.fit.read(HISTORY)),
            node.fit.facts.get("kept_epoch", node.fit.facts.get("best_epoch")),
            "valid_quality" in node.fit.facts,
        )
        for node in nodes[:_TRAINING]
    ], len(nodes)


def thresholds_of(run: Finished) -> tuple[list[Chart], int]:
    """Also gives the number of steps that set thresholds."""
    nodes = [
        node
        for node in _submitted_first(run)
        if isinstance(node.step, Threshold) and (node.fitted or node.step.value is not None)
    ]
    return [chart for node in nodes[:_THRESHOLDS] if (chart := _threshold(run, node))], len(nodes)


def _threshold(run: Finished, node: Node) -> Chart | None:
    step, facts = cast(Threshold, node.step), node.fitted.facts if node.fitted else {}
    value = facts["threshold"] if step.value is None else step.value
    if isinstance(value, list):
        return curves.per_concept_chart(node.name, value)
    drawn = "the draw's valid images" if step.split and step.tune_on == "valid" else step.tune_on
    note = f"The line marks {value:.3g}, " + (f"chosen on {drawn}." if facts else "which the job sets.")
    lines: dict[str, curves.Curve] = {}
    if "grid" in facts:
        lines[step.tune_on] = facts["grid"], facts["grid_f1"]
    source = node.input("scores")
    # An evaluation scores only the submitted steps.
    for split in scorer.rows if (scorer := run.graph.scorers.get(node.name)) else ():
        if split not in lines and split in source.rows:
            curve, sampled = _sampled_curve(run, source, split, step.never_empty)
            lines |= {split: curve} if curve else {}
            note += f" The {split} curve is of {sampled:,} images." if sampled else ""
    return curves.threshold_chart(node.name, lines, value, note) if lines else None


def _sampled_curve(
    run: Finished, source: Node, split: str, never_empty: bool
) -> tuple[curves.Curve | None, int | None]:
    """A large split gives evenly spaced shards, and then the number of their images too."""
    labels, vocabulary, shards = (
        run.corpus.labels(split, "concepts"),
        source.vocabulary(split),
        source.shards(split),
    )
    stride = -(-len(labels) * max(len(vocabulary), 100) // _CELLS)
    parts = [shard.read() for shard in shards[::stride]]
    parts = [rows.take(ids) for rows in parts if (ids := [key for key in rows.ids if key in labels])]
    if not parts or not vocabulary:
        return None, None
    gold = gold_of([labels[key] for rows in parts for key in rows.ids], vocabulary)
    scores = np.concatenate([rows.values for rows in parts])
    curve = curves.f1_curve(gold.masked(with_likeliest_on_top(scores) if never_empty else scores), gold)
    return curve, len(gold.sizes) if len(shards[::stride]) < len(shards) else None
