"""Works out which results a job needs, where each lives, and which are stored already."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

from raycap.corpus.corpus import Corpus, Split
from raycap.engine.resources import Cluster, DeviceName, Placement
from raycap.errors import InputError
from raycap.job.fingerprints import Fingerprints, Identity
from raycap.job.graph import Graph
from raycap.job.spec.schema import Job
from raycap.steps.core import own_patient
from raycap.steps.core.contract import Node
from raycap.steps.core.corrections import Stored, Verdicts, corrections_of
from raycap.steps.core.stage import feeds, streams
from raycap.store.folder import Folder
from raycap.store.results import Result, result_for

ON_DRIVER = Placement(0, 0, 0)

Targets = Mapping[Node, Iterable[str]]
"""The nodes that are wanted, each with the splits whose rows are."""
Part = tuple[Node, str]
"""A node's rows for one split."""


@dataclass
class Plan:
    job: Job
    corpus: Corpus
    store: Folder
    nodes: list[Node] = field(default_factory=list)
    """Each after its inputs."""
    identities: dict[str, Identity] = field(default_factory=dict)
    """By the key of each result that is not pinned."""
    problems: dict[Node, str] = field(default_factory=dict)
    """Why a node has no fingerprint."""
    corrected: dict[Node, set[str]] = field(default_factory=dict)
    """Why what a node has stored is not used."""
    verdicts: Verdicts = field(default_factory=Verdicts)
    may_pass: dict[Part, list[Node]] = field(default_factory=dict)
    """The rows that need not be stored, each with the steps that read them."""
    prints: Fingerprints | None = None
    is_part: bool = False
    """Whether its corpus is only the new images of another plan's, which will judge the failures."""

    @property
    def undigested(self) -> Mapping[str, Folder]:
        return self.prints.undigested if self.prints else {}

    def let_pass(self, targets: Targets, products: Container[str] = ("pixels",)) -> Self:
        """Rows of these kinds are not stored where nothing but streamed steps reads them."""
        readers: dict[Node, list[Node]] = defaultdict(list)
        for node in self.nodes:
            for parent in dict.fromkeys(node.parents):
                readers[parent].append(node)
        for node in self.nodes:
            step = node.step
            if (
                step.yields in products
                and (feeds(node) or streams(node))
                and node.step_name not in self.job.keep_rows
            ):
                learnt = {split for each in self.nodes for split in self._learns_from(each, node)}
                for split in node.rows.keys() - learnt - set(targets.get(node, ())):
                    own = [each for each in readers[node] if split in each.rows]
                    if own and all(map(streams, own)):
                        self.may_pass[node, split] = own
        return self

    def passes_to(self, node: Node) -> set[Node]:
        """The steps that still lack rows, and that can take this one's without their being stored."""
        readers = ((each, split) for split in node.rows for each in self.may_pass.get((node, split), ()))
        return {each for each, split in readers if self.lacks(each, split)}

    def _learns_from(self, reader: Node, node: Node) -> Iterable[str]:
        if reader.fitted is None or reader.fitted.name not in self.identities:
            return ()
        fields = {name for name, group in reader.inputs.items() if node in group}
        is_read = fields - set(reader.step.fit_ignores()) or node in reader.step.fit_reaches(reader)
        return reader.step.fit_splits() if is_read else ()

    def lacks(self, node: Node, split: str) -> bool:
        """Rows that have passed are lacking again once a step needs them that cannot read the files."""
        result, readers = node.rows[split], self.may_pass.get((node, split))
        if readers is None or (not feeds(node) and any(self.lacks(each, split) for each in readers)):
            return not result.has_rows
        return not result.is_stored

    def missing(self, node: Node) -> list[Result]:
        fit = [node.fitted] if node.fitted and not node.fitted.is_stored else []
        return fit + [result for split, result in node.rows.items() if self.lacks(node, split)]

    def fed(self, node: Node, split: str) -> list[Node]:
        """The inputs whose rows its own workers make from the image files."""
        passing = (each for each in node.parents if feeds(each) and (each, split) in self.may_pass)
        return [each for each in passing if not each.rows[split].has_rows]

    def due_splits(self, node: Node) -> list[str]:
        """Those that it lacks, and that no reader's workers will make on the way."""

        def is_left_to_readers(split: str) -> bool:
            readers = self.may_pass.get((node, split), ()) if feeds(node) else ()
            return any(self.lacks(each, split) for each in readers)

        return [split for split in node.rows if self.lacks(node, split) and not is_left_to_readers(split)]

    def is_due(self, node: Node) -> bool:
        return bool(node.fitted and not node.fitted.is_stored) or bool(self.due_splits(node))

    def place(self, node: Node, cluster: Cluster) -> Placement:
        return place(node, cluster, self.job.device)

    def placements(self, nodes: Iterable[Node], cluster: Cluster) -> dict[Node, Placement]:
        return placements(nodes, cluster, self.job.device)

    def sound(self) -> Self:
        """Raises the first problem, if there is one."""
        if self.problems:
            node, problem = next(iter(self.problems.items()))
            raise InputError(f"steps.{node.name}: {problem}")
        return self


def place(node: Node, cluster: Cluster, device: DeviceName) -> Placement:
    if (needs := node.step.needs()) is None:
        return ON_DRIVER
    most = node.step.most_workers()
    if needs[0] == "tasks" and device != "cpu" and not cluster.spares_gpu_nodes:
        # Tasks that took every CPU would keep the GPUs' actors waiting, each of which needs one.
        gpus = int(sum(machine.gpus for machine in cluster.machines))
        with suppress(InputError):
            return cluster.without(Placement(gpus, 1, 1)).place(*needs, device, most)
    if (asked := node.step.helpers()) is None:
        return cluster.place(*needs, device, most)
    asked = asked.model_copy(update={"workers": asked.workers or 1, "cpus": asked.cpus or 1})
    helpers = cluster.place("inference", asked, device)
    try:
        # The device is settled on the whole cluster, so that helpers never push training onto CPUs.
        settled: DeviceName = "cuda" if cluster.place(*needs, device, most).gpus else "cpu"
        return replace(cluster.without(helpers).place(*needs, settled, most), helpers=helpers)
    except InputError as error:
        raise InputError(f"{error} left beside its actors, which take {helpers}") from None


def placements(nodes: Iterable[Node], cluster: Cluster, device: DeviceName) -> dict[Node, Placement]:
    """Refuses the job if any of these can never run."""
    placed, refusals = {}, []
    for node in nodes:
        try:
            placed[node] = place(node, cluster, device)
        except InputError as error:
            refusals.append(f"  {node.name}: {error}.")
    if refusals:
        advice = "Change these steps' `resources`, or join a larger cluster with --address."
        raise InputError("\n".join(["The job does not fit the cluster.", *refusals, advice]))
    return placed


def scored_splits(node: Node, corpus: Corpus) -> list[str]:
    """The splits that have labels for this node's predictions, and that it has not been fitted to."""
    seen = {split for each in node.lineage() for split in each.step.memorises()}
    held_out = [split for split in ("valid", "dev", "test") if split not in seen]
    return [split for split in held_out if split in corpus.splits and corpus.splits[split].labels(node.task)]


def whole_job(graph: Graph, corpus: Corpus, score_on: Container[str] = ("valid", "dev", "test")) -> Targets:
    """Scores on the labelled held-out splits, test predictions, and all rows of a step that nothing uses."""
    used = {parent for node in graph.nodes.values() for parent in node.parents}
    targets = {
        node: [split for split in corpus.splits if split in (node.step.splits or corpus.splits)]
        for node in graph.nodes.values()
        if node not in used
    }
    for name, scorer in graph.scorers.items():
        targets[scorer] = [split for split in scored_splits(graph.nodes[name], corpus) if split in score_on]
        # A ceiling cannot be computed on a test split that has no labels.
        node, test = graph.nodes[name], corpus.splits.get("test")
        revealed = [task for each in node.lineage() if (task := each.step.reveals)]
        wanted = test and (all(map(test.labels, revealed)) or node in graph.submitted.values())
        targets[node] = ["test"] if wanted else []
    return targets


def make_plan(job: Job, graph: Graph, targets: Targets, prints: Fingerprints, store: Folder) -> Plan:
    """A node that comes with its fit and models is pinned: it is applied as it is."""
    plan = Plan(job, prints.corpus, store, prints=prints)
    wanted = demand(graph, targets)
    for node in graph.nodes.values():
        if node not in wanted:
            continue
        plan.nodes.append(node)
        if blocked := next((parent for parent in node.parents if parent in plan.problems), None):
            plan.problems[node] = f"waits for {blocked.name}"
            continue
        try:
            _bind(plan, node, wanted[node], prints)
        except InputError as error:
            plan.problems[node] = str(error)
    return plan


def demand(graph: Graph, targets: Targets) -> dict[Node, set[str]]:
    """Every node that the targets need, with the splits whose rows they need of it."""
    wanted: dict[Node, set[str]] = defaultdict(set, {node: set(splits) for node, splits in targets.items()})
    for node in reversed(graph.nodes.values()):
        if node in wanted:
            if not node.step.applies:
                wanted[node] = set()
            learning = node.step.fit_splits() if node.step.fits and node.fitted is None else ()
            for name, group in node.inputs.items():
                for parent in group:
                    wanted[parent] |= {*wanted[node], *(() if name in node.step.fit_ignores() else learning)}
    return wanted


def _bind(plan: Plan, node: Node, splits: set[str], prints: Fingerprints) -> None:
    def result(part: str, identity: Identity, split: Split | None = None) -> Result:
        label, corrections = (
            f"{node.step.kind}-{part}",
            (each for each in corrections_of(node.step) if each.part == part),
        )
        of = partial(Stored, node, split=split, fs=plan.corpus.fs)
        identity, reasons = plan.verdicts.applied(plan.store, label, identity, corrections, of)
        plan.corrected.setdefault(node, set()).update(reasons)
        if part == "fit" and "patients" in identity:
            unaware = {name: each for name, each in identity.items() if name != "patients"}
            plan.corrected[node].update([own_patient.WHY] * result_for(plan.store, label, unaware).is_stored)
        made = result_for(plan.store, label, identity)
        plan.identities[made.name] = identity
        return made

    corpus, shard_size = plan.corpus, plan.job.shard_size
    for split in sorted(splits):
        corpus.split(split)
    node.models = node.models or {
        field: prints.source(name) for field, name in node.step.model_names().items()
    }
    is_pinned = node.fitted is not None
    if node.step.fits and not is_pinned:
        node.fitted = result("fit", prints.of_fit(node))
    for split in corpus.splits:
        if split in splits:
            identity = prints.of_rows(node, split, shard_size, is_pinned)
            node.rows[split] = result("rows", identity, corpus.splits[split])
            node.shard_counts[split] = math.ceil(len(corpus.splits[split].ids) / shard_size)
