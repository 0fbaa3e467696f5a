"""Reads what the page of `raycap compare` shows, from two runs or from two submission files."""

from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from raycap.corpus.corpus import Corpus, Split
from raycap.corpus.layouts.discover import NEW, open_images
from raycap.corpus.tables.labels import Task, read_names
from raycap.errors import InputError
from raycap.files import Place
from raycap.job.finished_run import open_finished
from raycap.job.run_record import read_scored
from raycap.metrics.registry import METRICS
from raycap.metrics.submission_files import Marking, read_labels
from raycap.progress import Progress
from raycap.report.gather.examples import submitted
from raycap.report.gather.rerun import settings_of
from raycap.report.gather.scores import scores_by_id
from raycap.report.render.comparison import comparison_page
from raycap.report.render.examples import Judged
from raycap.report.write import opened
from raycap.store.folder import Folder

_ABSENT = "\N{EN DASH}"


def page_of_runs(outcome: Mapping[str, Any], data: Place | None, progress: Progress) -> bytes:
    """Both runs were scored on the same labels, so A's corpus serves for both."""
    folders, split = [Folder(outcome[side]) for side in "ab"], outcome["split"]
    records = [read_scored(folder) for folder in folders]
    first = opened(folders[0], records[0], data, progress)
    runs, judged = [first, open_finished(folders[1], records[1], first.corpus)], []
    for task, steps in outcome["steps"].items():
        nodes = [run.graph.nodes[step] for run, step in zip(runs, steps, strict=True)]
        for run, node in zip(runs, nodes, strict=True):
            if split not in node.rows:
                raise InputError(f"{run.out.address} has lost the rows of '{node.name}'. Run its job again.")
        metric = next((name for name in outcome["metrics"] if _task_of(name) == task), None)
        scores = [
            metric and scores_by_id(run, step, split, metric) for run, step in zip(runs, steps, strict=True)
        ]
        known = [each for each in scores if each] if all(scores) else []
        predicted = [submitted(run, node, split) for run, node in zip(runs, nodes, strict=True)]
        gold = first.corpus.labels(split, task)
        judged.append(Judged(task, split, metric if known else None, gold, predicted, known))
    sides = [
        f"{folder.name} ({', '.join(pair[side] for pair in outcome['steps'].values())})"
        for side, folder in enumerate(folders)
    ]
    return comparison_page(sides, outcome, first.corpus, judged, _differing(records))


def page_of_files(
    outcome: Mapping[str, Any], marking: Marking, scores: Sequence[Mapping[str, np.ndarray]]
) -> bytes:
    """`scores` are each file's, in the gold table's order."""
    metric = next(iter(outcome["metrics"]))
    task = _task_of(metric)
    gold = read_labels(marking.gold, task, quiet := Progress(False), marking.columns)
    predicted = [read_labels(outcome[side], task, quiet) for side in "ab"]
    images = open_images(marking.images, gold) if marking.images else None
    split = Split(list(gold), images.splits[NEW].files if images else {})
    setattr(split, task, gold)
    names = read_names(marking.names) if marking.names else {}
    corpus = Corpus("", images and images.fs, {"gold": split}, names)
    by_id = [dict(zip(gold, side[metric].tolist(), strict=True)) for side in scores]
    sides = ["/".join(PurePosixPath(outcome[side]).parts[-3:]).lstrip("/") for side in "ab"]
    return comparison_page(sides, outcome, corpus, [Judged(task, "gold", metric, gold, predicted, by_id)])


def _task_of(metric: str) -> Task:
    """The user's own metrics are of captions."""
    return "concepts" if metric in METRICS and METRICS[metric].task == "concepts" else "captions"


def _differing(records: Sequence[Mapping[str, Any]]) -> list[tuple[str, str, str]]:
    """A step that only one run has gets one row."""
    a, b = map(settings_of, records)
    found = []
    for step in a | b:
        kinds = [side[step][0] if step in side else _ABSENT for side in (a, b)]
        if kinds[0] != kinds[1]:
            found.append((f"{step}.use", kinds[0], kinds[1]))
            continue
        first, second = ({each.path: each.value for each in side[step][1]} for side in (a, b))
        found += [
            (f"{step}.{path}".lstrip("."), first.get(path, _ABSENT), second.get(path, _ABSENT))
            for path in first | second
            if first.get(path) != second.get(path)
        ]
    return found
