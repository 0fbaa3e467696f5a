"""A sweep's question: which score of which job, and which steps its settings change."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from raycap.errors import InputError, suggest
from raycap.job import inplace, space
from raycap.job.files import locate_setting, overridden
from raycap.job.fingerprints import Fingerprints
from raycap.job.graph import Graph, build_graph
from raycap.job.plan import Plan, make_plan, scored_splits
from raycap.job.schema import Sweep, validate
from raycap.metrics.scoring import require_metrics
from raycap.steps.base import Node
from raycap.steps.score import task_of
from raycap.steps.training import TrainingStep
from raycap.store.folder import Folder

_FIXED_FIELDS = ("format", "data", "resplit", "sweep")


@dataclass(frozen=True)
class Experiment:
    document: Mapping[str, Any]
    step: str
    metric: str
    split: str
    varied: frozenset[str]
    """The nodes that the swept settings reach."""
    swapped_in: frozenset[str]
    """Nodes that only a swept input leads to."""
    reach: inplace.Reach | None
    """Set where every configuration can be scored in memory."""
    prints: Fingerprints
    store: Folder

    def plan(self, values: space.Values) -> Plan:
        """All that one configuration's score needs. Its last node is the one that scores."""
        job = validate(overridden(self.document, values))
        graph = build_graph(job)
        if self.step not in graph.scorers:
            raise InputError(f"With {values}, the job has no step '{self.step}' to score.")
        if self.split not in scored_splits(graph.nodes[self.step], self.prints.corpus):
            raise InputError(f"With {values}, '{self.step}' has trained on images of the {self.split} split.")
        return make_plan(
            job, graph, {graph.scorers[self.step]: [self.split]}, self.prints, self.store
        ).sound()

    def whole_plan(self) -> Plan:
        """The job as written, with whatever else a configuration may take as its input."""
        job = validate(self.document)
        graph = build_graph(job)
        wanted = [graph.scorers[self.step], *(graph.nodes[name] for name in self.swapped_in)]
        return make_plan(job, graph, {node: [self.split] for node in wanted}, self.prints, self.store).sound()

    def board(self, plan: Plan) -> inplace.Board | None:
        """The stored inputs in memory, once the plan's unvaried steps have run."""
        if self.reach is None:
            return None
        nodes = [node for node in plan.nodes if node.name in self.reach.stored]
        cells = inplace.load_cells(nodes, self.reach.lowest_score, plan.corpus, self.split, self.metric)
        return inplace.Board(self.document, self.step, *cells)

    def trainers(self, plan: Plan) -> list[Node]:
        return [
            node for node in plan.nodes if node.name in self.varied and isinstance(node.step, TrainingStep)
        ]


def experiment_of(
    document: Mapping[str, Any], settings: Sweep, prints: Fingerprints, store: Folder
) -> Experiment:
    graph, corpus = build_graph(validate(document)), prints.corpus
    variants = [graph, *_variants(document, settings)]
    step, _, metric = settings.maximize.rpartition(".")
    if step not in graph.scorers:
        raise InputError(
            "sweep.maximize is STEP.METRIC, for a step that yields concepts or captions. "
            + suggest(step or metric, graph.scorers)
        )
    node, targets = graph.nodes[step], [each.nodes[step] for each in variants if step in each.scorers]
    open_splits = [
        split for split in ("dev", "valid") if all(split in scored_splits(each, corpus) for each in targets)
    ]
    if not open_splits:
        raise InputError(
            f"A sweep chooses on valid or dev images with {task_of(node)} that '{step}' did not train on, "
            "and there are none. With a `split` step, add `resplit` to the job."
        )
    split = open_splits[0]
    require_metrics([metric], task_of(node), corpus.splits[split].manual is not None)

    paths = [locate_setting(document, path) for path in settings.space]
    swept = {
        name
        for keys in paths
        for name in (keys[1:2] if keys[0] == "steps" and keys[1:] else document["steps"])
    }
    ancestors = {each.name: each for target in targets for each in target.lineage()}
    used = {each.step_name for each in ancestors.values()}
    if idle := [keys[1] for keys in paths if keys[0] == "steps" and keys[1:] and keys[1] not in used]:
        raise InputError(f"sweep.space: the step '{idle[0]}' has no effect on {settings.maximize}.")
    varied = {
        name
        for name, each in graph.nodes.items()
        if any(earlier.step_name in swept for earlier in each.lineage())
    }
    reach = inplace.reach_of(variants, swept, step, split) if metric in inplace.METRICS else None
    extra = (ancestors.keys() | set(reach.stored if reach else ())) & graph.nodes.keys()
    swapped_in = extra - {each.name for each in node.lineage()}
    return Experiment(
        document, step, metric, split, frozenset(varied), frozenset(swapped_in), reach, prints, store
    )


def _variants(document: Mapping[str, Any], settings: Sweep) -> Iterator[Graph]:
    """The job with each swept value alone. A value that its setting cannot take is refused here.

    A rule between several settings is left to the trials, where another swept value may satisfy it.
    """
    for path, dimension in settings.space.items():
        keys = locate_setting(document, path)
        if keys[0] in _FIXED_FIELDS:
            raise InputError(f"sweep.space.{path}: every trial must share the job's `{keys[0]}`.")
        for value in space.extremes(dimension):
            try:
                yield build_graph(validate(overridden(document, {path: value})))
            except InputError as error:
                if ".".join(keys[:3]) in str(error) or (
                    keys[2:3] == ["weights"] and "weights names" in str(error)
                ):
                    raise InputError(f"sweep.space.{path} cannot be {value!r}. {error}") from None
