"""The leaderboards, from metrics.json and each image's stored scores."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from raycap.corpus.tables.labels import Task
from raycap.job.evidence.patients import count_patients, patients_of
from raycap.job.finished_run import Finished
from raycap.job.outputs import uses_gold
from raycap.report.render.modalities import modalities
from raycap.report.render.scores import Board, Entry, leaderboard
from raycap.steps.core.scoring import PER_IMAGE


def board_of(run: Finished, task: Task, metrics: Mapping[str, Any]) -> Board | None:
    graph, ceilings = run.graph, uses_gold(run.graph)
    blind = metrics.get("blind", {}).get(task, {})
    entries = [
        Entry(
            name,
            graph.nodes[name].step.kind,
            graph.nodes[name] is graph.submitted.get(task),
            name in ceilings,
            metrics["steps"].get(name, {}),
            metrics.get("intervals", {}).get(name, {}),
            blind.get("scores", {}),
            metrics.get("controls", {}).get(name, {}),
            metrics.get("chosen_on", {}).get(name, {}),
        )
        for name in graph.scorers
        if graph.nodes[name].step.yields == task
    ]
    board = leaderboard(
        task,
        entries,
        lambda split: modalities(run.corpus.split(split), run.corpus.labels(split, task)),
        lambda step, split, metric: image_scores(run, step, split, metric),
        lambda split: patients_of(run.corpus.split(split), run.corpus.labels(split, task)),
    )
    return board and board._replace(
        blind=blind.get("predictions", {}).get(board.metric),
        patients=count_patients(run.corpus.split(board.split), run.corpus.labels(board.split, task)),
    )


def image_scores(run: Finished, step: str, split: str, metric: str) -> np.ndarray | None:
    """In the order of the gold table."""
    if (scores := scores_by_id(run, step, split, metric)) is None:
        return None
    return np.array([scores.get(key) for key in run.corpus.labels(split, run.graph.nodes[step].task)], float)


def scores_by_id(run: Finished, step: str, split: str, metric: str) -> dict[str, float] | None:
    """NaN marks an image that does not count."""
    if (result := run.graph.scorers[step].rows.get(split)) is None:
        return None
    file = parquet.ParquetFile(pa.BufferReader(result.read(PER_IMAGE)))
    if metric not in file.schema_arrow.names:
        return None
    ids, scores = file.read(["ID", metric]).to_pydict().values()
    return dict(zip(ids, np.array(scores, float).tolist(), strict=True))
