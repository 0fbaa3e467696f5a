"""Measures a job's heavy steps on a sample of its corpus, and projects their time for the whole."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, get_args

from raycap.benchmarking.figures import IMAGES, Figures, concluded
from raycap.benchmarking.projection import projected, totalled
from raycap.benchmarking.trials import Trials, narrowed, placements_of
from raycap.corpus.corpus import Corpus
from raycap.errors import InputError, suggest
from raycap.files import Place
from raycap.job.executor import Executor
from raycap.job.fingerprints import Fingerprints
from raycap.job.graph import Graph, build_graph
from raycap.job.plan import Plan, demand, make_plan, whole_job
from raycap.job.spec.schema import Job, validate
from raycap.job.workspace import JobSource, corpus_of, default_out, job_document, open_workspace
from raycap.progress import Progress
from raycap.settings import ServingPrecision
from raycap.steps.core.contract import Node
from raycap.steps.core.training import TrainingStep

RECORD = "bench.json"
PLOT = "bench.png"
# One to warm up, and two to time.
_SHARDS_EACH = 3
_HELD_OUT = 64
_LARGEST_SHARD = 65536


def bench(
    job: JobSource,
    *,
    data: Place | None = None,
    out: Place | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    steps: Sequence[str] = (),
    images: int = IMAGES,
    workers: Sequence[int] = (),
    batch_sizes: Sequence[int] = (),
    precisions: Sequence[str] = (),
    project: Sequence[int] = (),
    progress: bool = True,
) -> dict[str, Any]:
    """Returns what `raycap bench --json` prints. `images` is each worker's share of a trial.

    `project` has the numbers of GPUs for which to project the job's hours.
    """
    from raycap.benchmarking.plot import plot

    _check(images, workers, batch_sizes, precisions, project)
    typed, shown = validate(job_document(job, data, overrides)), Progress(progress)
    graph, corpus = build_graph(typed), corpus_of(typed, shown)
    wanted = demand(graph, whole_job(graph, corpus, typed.score_on))
    heavy = _heavy(graph, wanted, steps)
    epochs = {node: node.step.train.epochs for node in wanted if isinstance(node.step, TrainingStep)}
    split = "train" if "train" in corpus.splits else next(iter(corpus.splits))
    typed, images = _resharded(typed, images, batch_sizes)
    for node in graph.nodes.values():
        _shorten(node)

    with open_workspace(out or f"{default_out(job)}-bench", corpus, address, shown) as workspace:
        unbound = Plan(typed, corpus, workspace.store)
        placed = {name: placements_of(nodes[0], unbound, workspace, workers) for name, nodes in heavy.items()}
        if project and not any(each[0].gpus for each in placed.values()):
            raise InputError(
                "--project goes from what a GPU was timed at, and none of these steps runs on one."
            )
        sample = _sample(corpus, split, images * max(each[-1].workers for each in placed.values()))
        workspace = replace(workspace, prints=Fingerprints(sample, workspace.prints.digests))
        targets = {nodes[0]: [split] for nodes in heavy.values()}
        plan = make_plan(typed, graph, targets, workspace.prints, workspace.store)
        shown.say(f"Running the job once on {len(sample.splits[split].ids):,} images of '{split}'.")
        Executor(plan, workspace.runtime, shown).run()
        found: dict[str, Figures] = {}
        on_more: dict[int, dict[str, Figures]] = {gpus: {} for gpus in project}
        for name, nodes in heavy.items():
            timing = Trials(nodes[0], plan, workspace, split, images)
            if trials := timing.search(placed[name], batch_sizes, precisions):
                node = nodes[0]
                load = sum(len(corpus.split(each).ids) for each in wanted[node])
                load = epochs[node] * _trained_on(node, sample, corpus) if node in epochs else load
                found[name] = {"use": node.step.kind, **concluded(trials, load, len(nodes))}
                for gpus, each in on_more.items():
                    each[name] = projected(timing, placed[name][0], found[name], gpus)
        if not found:
            raise InputError(f"None of these steps works through images: {', '.join(heavy)}.")
        record = {
            "cluster": str(workspace.runtime.cluster),
            "shard_size": typed.shard_size,
            "steps": found,
            "projected_seconds": sum(each["projected_seconds"] for each in found.values()),
            "bottleneck": max(found, key=lambda name: found[name]["projected_seconds"]),
            "projections": [totalled(each, gpus) for gpus, each in on_more.items()],
        }
        workspace.out.write_record(RECORD, record)
        workspace.out.write(PLOT, plot(found))
        folder = workspace.out.address
        return record | {"out": folder, "record": f"{folder}/{RECORD}", "plot": f"{folder}/{PLOT}"}


def _check(
    images: int,
    workers: Sequence[int],
    batch_sizes: Sequence[int],
    precisions: Sequence[str],
    project: Sequence[int],
) -> None:
    for flag, values in (
        ("--images", [images]),
        ("--workers", workers),
        ("--batch-sizes", batch_sizes),
        ("--project", project),
    ):
        if not all(1 <= value <= _LARGEST_SHARD for value in values):
            raise InputError(f"{flag} takes numbers from 1 to {_LARGEST_SHARD:,}.")
    for precision in precisions:
        if precision not in get_args(ServingPrecision):
            raise InputError(
                f"--precisions: there is no '{precision}'. {suggest(precision, get_args(ServingPrecision))}"
            )


def _heavy(graph: Graph, wanted: Mapping[Node, Any], named: Sequence[str]) -> dict[str, list[Node]]:
    """Each step's copies. An endpoint, which may charge, is called only if a named step needs it."""
    groups: dict[str, list[Node]] = {}
    for node in graph.nodes.values():
        if node in wanted and node.step.needs() and node.step.yields != "metrics" and not node.step.searches:
            groups.setdefault(node.step_name, []).append(node)
    for name in named:
        if name not in groups:
            raise InputError(f"--step: the job has no heavy step '{name}'. {suggest(name, groups)}")
    chosen = named or [
        name
        for name, nodes in groups.items()
        if not any(each.step.calls_endpoint() for each in nodes[0].lineage())
    ]
    if not chosen:
        raise InputError(
            "The job has no step that decodes, trains or runs a model, so there is nothing to time."
        )
    return {name: nodes for name, nodes in groups.items() if name in chosen}


def _trained_on(node: Node, sample: Corpus, corpus: Corpus) -> int:
    """The corpus's images that it would learn from, by the share of the sample's that it did."""
    pooled = "split" in node.inputs
    splits = node.step.fit_splits() if pooled else node.step.fit_splits()[:1]
    drawn, whole = (sum(len(each.split(split).ids) for split in splits) for each in (sample, corpus))
    return round(int(node.fit.facts["images"]) * whole / drawn)


def _resharded(job: Job, images: int, batch_sizes: Sequence[int]) -> tuple[Job, int]:
    """Shards small enough that each worker has several, and large enough for every batch."""
    size = max([min(job.shard_size, math.ceil(images / _SHARDS_EACH)), *batch_sizes])
    return job.model_copy(update={"shard_size": size}), size * max(_SHARDS_EACH, math.ceil(images / size))


def _shorten(node: Node) -> None:
    if isinstance(step := node.step, TrainingStep):
        rare = {"min_count": 1} if "min_count" in type(step).model_fields else {}
        node.step = step.model_copy(update={"train": step.train.model_copy(update={"epochs": 1}), **rare})


def _sample(corpus: Corpus, timed: str, count: int) -> Corpus:
    def drawn(ids: Sequence[str], size: int) -> list[str]:
        return [ids[row] for row in sorted(random.Random(0).sample(range(len(ids)), min(size, len(ids))))]

    sizes = {name: count if name == timed else min(count, _HELD_OUT) for name in corpus.splits}
    return narrowed(corpus, {name: drawn(corpus.splits[name].ids, size) for name, size in sizes.items()})
