"""Works out which score a sweep maximises, and which steps its settings change."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from raycap.errors import InputError, suggest
from raycap.job.fingerprints import Fingerprints
from raycap.job.graph import Graph, build_graph
from raycap.job.plan import Plan, make_plan, scored_splits
from raycap.job.spec.files import locate_setting, overridden
from raycap.job.spec.schema import Job, Sweep, validate
from raycap.metrics.registry import is_always_scored
from raycap.metrics.scoring import require_metrics
from raycap.steps.core.contract import Node
from raycap.steps.core.training import TrainingStep
from raycap.store.folder import Folder
from raycap.store.results import fingerprint
from raycap.sweeping import space
from raycap.sweeping.in_memory.board import Board
from raycap.sweeping.in_memory.loading import load_cells
from raycap.sweeping.in_memory.reach import METRICS, Reach, reach_of, reached_by
from raycap.sweeping.in_memory.variants import Variants

_FIXED_FIELDS = (
    "format",
    "data",
    "columns",
    "holdout",
    "store",
    "resplit",
    "sweep",
    "metrics",
    "metric_models",
    "score_on",
)
_CHANGE_THE_LOSS = {"loss", "min_count", "max_tokens", "reward", "cut_penalty", "stop_on"}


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
    reach: Reach | None
    """Set where every configuration can be scored in memory."""
    outside: list[str]
    """Digests of the files and models that any configuration names."""
    prints: Fingerprints
    store: Folder
    folder: str = field(default_factory=os.getcwd)
    """Where the job's relative paths start."""

    def plan(self, values: space.Values) -> Plan:
        """All that one configuration's score needs. Its last node is the one that scores."""
        job = _scored_by(self.metric, self.document, values)
        graph = build_graph(job)
        if self.step not in graph.scorers:
            raise InputError(f"With {values}, the job has no step '{self.step}' to score.")
        if self.split not in scored_splits(graph.nodes[self.step], self.prints.corpus):
            raise InputError(
                f"With {values}, '{self.step}' has been fitted to images of the {self.split} split."
            )
        return make_plan(
            job, graph, {graph.scorers[self.step]: [self.split]}, self.prints, self.store
        ).sound()

    def whole_plan(self) -> Plan:
        """The job as written, with whatever else a configuration may take as its input."""
        job = validate(self.document)
        graph = build_graph(job)
        wanted = [graph.nodes[name] for name in (self.step, *self.swapped_in)]
        splits = [self.split, *(self.reach.tuning_splits if self.reach else ())]
        return make_plan(job, graph, dict.fromkeys(wanted, splits), self.prints, self.store).sound()

    def board(self, plan: Plan, paths: Sequence[str]) -> Board | None:
        """The stored inputs in memory, once the plan's unvaried steps have run."""
        if self.reach is None:
            return None
        nodes = [node for node in plan.nodes if node.name in self.reach.stored]
        cells = load_cells(nodes, self.reach, plan.corpus, self.split, self.metric)
        whole = self.reach.lowest_score == -math.inf
        return Board(Variants(self.document, paths), self.step, *cells, whole) if cells else None

    def trial_nodes(self, plan: Plan) -> list[Node]:
        """What a trial computes on Ray: the varied steps, and a score that needs a model."""
        nodes = [node for node in plan.nodes if node.name in self.varied]
        scorer = build_graph(_scored_by(self.metric, self.document, {})).scorers[self.step]
        return [node for node in (*nodes, scorer) if node.step.needs()]

    def decodes_only(self, plan: Plan) -> bool:
        """Whether trials decode with one model and train nothing, so that each can keep it for the next."""
        steps = [node.step for node in plan.nodes if node.name in self.varied]
        return sum(step.decodes_text for step in steps) == 1 and not any(
            isinstance(step, TrainingStep) or step.searches for step in steps
        )

    def trainers(self, plan: Plan) -> list[Node]:
        return [
            node for node in plan.nodes if node.name in self.varied and isinstance(node.step, TrainingStep)
        ]


def _scored_by(metric: str, document: Mapping[str, Any], values: space.Values) -> Job:
    """A trial's job, which pays for no other metric's model."""
    return validate(overridden(document, {**values, "metrics": [] if is_always_scored(metric) else [metric]}))


def experiment_of(
    document: Mapping[str, Any], settings: Sweep, prints: Fingerprints, store: Folder
) -> Experiment:
    graph, corpus = build_graph(validate(document)), prints.corpus
    variants = [graph, *_variants(document, settings)]
    _check_weights(document, settings, variants)
    step, _, metric = settings.maximize.partition(".")
    if step not in graph.scorers or not metric:
        raise InputError(
            "sweep.maximize is STEP.METRIC, for a step that yields concepts or captions. "
            + suggest(step, graph.scorers)
        )
    node, targets = graph.nodes[step], [each.nodes[step] for each in variants if step in each.scorers]
    open_splits = [
        split for split in ("dev", "valid") if all(split in scored_splits(each, corpus) for each in targets)
    ]
    if not open_splits:
        raise InputError(
            f"A sweep chooses on valid or dev images with {node.task} that '{step}' was not fitted to, "
            "and there are none. With a `split` step or per-label thresholds, add `resplit` to the job."
        )
    split = open_splits[0]
    require_metrics([metric], node.task, corpus.splits[split].manual is not None)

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
    varied = reached_by(swept, [graph])
    reach = reach_of(variants, swept, step) if metric in METRICS else None
    extra = (ancestors.keys() | set(reach.stored if reach else ())) & graph.nodes.keys()
    swapped_in = extra - {each.name for each in node.lineage()}
    steps = [each.step for target in targets for each in target.lineage()]
    with ThreadPoolExecutor(4) as pool:
        outside = list(
            pool.map(prints.of_file, sorted({name for each in steps for name in each.file_names()}))
        )
    models = sorted({name for each in steps for name in each.model_names().values()})
    outside += [prints.of_model(prints.source(name)) for name in models]
    outside += sorted({digest for each in steps for digest in prints.of_code(each).values()})
    if not is_always_scored(metric):
        scorer = build_graph(_scored_by(metric, document, {})).scorers[step]
        outside += [prints.of_model(prints.source(name)) for name in scorer.step.model_names().values()]
        outside += prints.of_code(scorer.step).values()
        read = scorer.step.rows_also_read(scorer, corpus, split) or []
        outside.append(fingerprint([scorer.step.identity(), read]))
    return Experiment(
        document, step, metric, split, frozenset(varied), frozenset(swapped_in), reach, outside, prints, store
    )


def _check_weights(document: Mapping[str, Any], settings: Sweep, variants: list[Graph]) -> None:
    for path in settings.space:
        if (keys := locate_setting(document, path))[2:3] == ["weights"] and keys[3:]:
            nodes = [node for graph in variants for node in graph.nodes.values() if node.step_name == keys[1]]
            members = {
                name for node in nodes for each in node.parents for name in (each.name, each.step_name)
            }
            if keys[3] not in members:
                raise InputError(
                    f"sweep.space.{path}: '{keys[3]}' is not a member. {suggest(keys[3], members)}"
                )


def _variants(document: Mapping[str, Any], settings: Sweep) -> Iterator[Graph]:
    """The job with each swept value alone. A value that its setting cannot take is refused here.

    A rule between several settings is left to the trials, where another swept value may satisfy it.
    """
    for path, dimension in settings.space.items():
        keys = locate_setting(document, path)
        if keys[0] in _FIXED_FIELDS:
            raise InputError(f"sweep.space.{path}: every trial must share the job's `{keys[0]}`.")
        if settings.asha and set(keys[2:3]) & _CHANGE_THE_LOSS:
            raise InputError(
                f"sweep.space.{path} changes what the loss means, so ASHA cannot compare trials by it."
            )
        for value in space.extremes(dimension):
            try:
                graph = build_graph(validate(overridden(document, {path: value})), checked=False)
            except InputError as error:
                if ".".join(keys[:3]) in str(error):
                    raise InputError(f"sweep.space.{path} cannot be {value!r}. {error}") from None
            else:
                yield graph
