"""Links a job's steps into a graph."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter

from raycap.corpus.tables.labels import Task
from raycap.errors import InputError, suggest
from raycap.job.spec.schema import Job
from raycap.metrics.registry import of_labels_in
from raycap.novelty.familiar import Familiar
from raycap.steps.core.contract import Input, Node, Step
from raycap.steps.kinds import scoring_step

TASKS: tuple[Task, ...] = ("concepts", "captions")
MAX_NODES = 5_000
MAX_LINKS = 50_000


@dataclass
class Graph:
    nodes: dict[str, Node]
    """Each after its inputs. A repeated step `name` gives `name[1]`, `name[2]` and so on."""
    scorers: dict[str, Node]
    """For each node that yields predictions, the node that scores them."""
    submitted: dict[Task, Node]
    familiar: Familiar | None = None
    """What the training images look like, once that is known."""

    @property
    def textures(self) -> Node | None:
        return next((node for node in self.nodes.values() if node.step.yields == "textures"), None)

    @property
    def embedded(self) -> Node | None:
        """In a job that submits nothing, the last step whose embeddings no other step reads."""
        read = {parent for node in self.nodes.values() for parent in node.parents}
        ends = [node for node in self.nodes.values() if node.step.yields == "embeddings" and node not in read]
        return ends[-1] if ends and not self.submitted else None

    @property
    def outputs(self) -> list[Node]:
        """The steps whose rows are the job's answer for an image."""
        return [embedded] if (embedded := self.embedded) else list(self.submitted.values())

    def only(self, names: Container[str]) -> "Graph":
        """With these of its nodes, which must include the submitted ones and all that they need."""
        nodes = {name: node for name, node in self.nodes.items() if name in names}
        return Graph(
            nodes, {name: node for name, node in self.scorers.items() if node.name in names}, self.submitted
        )


def build_graph(job: Job, scored: bool = True, checked: bool = True) -> Graph:
    """Without `checked`, only the links must be sound."""
    groups: dict[str, list[Node]] = {}
    count = links = 0
    for name in _in_order(job):
        groups[name] = []
        for node in _expand(name, job.steps[name], groups):
            groups[name].append(node)
            count, links = count + 1, links + len(node.parents)
            if count > MAX_NODES or links > MAX_LINKS:
                raise InputError(
                    f"steps.{name}: with its repeats, the job has over {MAX_NODES:,} steps "
                    f"or {MAX_LINKS:,} inputs."
                )
    nodes = {node.name: node for group in groups.values() for node in group}
    for node in nodes.values() if checked else ():
        try:
            node.step.check(node)
        except InputError as error:
            raise InputError(f"steps.{node.step_name}: {error}") from None
    scorers = {
        name: Node(f"{name}:score", _scorer(job, node), {"predictions": [node]})
        for name, node in nodes.items()
        if scored and node.step.yields in TASKS and not node.step.reveals
    }
    seeing: set[Node] = set()
    for node in nodes.values():
        if node.step.reveals or not seeing.isdisjoint(node.parents):
            seeing.add(node)
    submitted = {}
    for task in TASKS:
        offered = {node.name: node for name in job.steps for node in groups[name] if node.step.yields == task}
        if (chosen := getattr(job.submit, task)) is not None and chosen not in offered:
            raise InputError(f"submit.{task}: no step '{chosen}' yields {task}. {suggest(chosen, offered)}")
        if chosen and offered[chosen].step.reveals:
            raise InputError(f"submit.{task}: '{chosen}' reads the gold labels, and so predicts nothing.")
        fair = [name for name, node in offered.items() if node not in seeing]
        fair.sort(key=lambda name: not offered[name].step.is_baseline)
        if chosen or fair:
            submitted[task] = offered[chosen or fair[-1]]
    return Graph(nodes | {node.name: node for node in scorers.values()}, scorers, submitted)


def _scorer(job: Job, node: Node) -> Step:
    aim = job.sweep.maximize.partition(".")[2] if job.sweep else ""
    if node.step.yields == "concepts" and of_labels_in([*job.metrics, aim]):
        return scoring_step(node.name, by_label=True)
    if node.step.yields != "captions" or not job.metrics:
        return scoring_step(node.name)
    return scoring_step(
        node.name,
        metrics=job.further_metrics,
        metric_models=job.metric_models,
        resources=job.metric_resources,
    )


def _names(link: str | Sequence[str]) -> Sequence[str]:
    return [link] if isinstance(link, str) else link


def _in_order(job: Job) -> list[str]:
    """The file's order, except that a step comes after its inputs."""
    needs: dict[str, list[str]] = {name: [] for name in job.steps}
    for name, step in job.steps.items():
        for field, mark, link in step.links():
            for given in _names(link):
                target = given.partition("[")[0]
                if target not in job.steps or job.steps[target].yields not in mark.products:
                    raise InputError(f"steps.{name}.{field}: {_why_not(job, name, target, mark)}")
                needs[name].append(target)
    sorter = TopologicalSorter(needs)
    try:
        sorter.prepare()
    except CycleError as error:
        raise InputError(f"These steps need each other: {' -> '.join(error.args[1])}.") from None
    order: list[str] = []
    ready: set[str] = set()
    while sorter.is_active():
        ready.update(sorter.get_ready())
        order.append(next(name for name in job.steps if name in ready))
        ready.remove(order[-1])
        sorter.done(order[-1])
    return order


def _why_not(job: Job, name: str, target: str, mark: Input) -> str:
    fitting = [other for other, step in job.steps.items() if step.yields in mark.products and other != name]
    if target not in job.steps:
        return f"there is no step '{target}'. {suggest(target, fitting)}"
    wanted, given = " or ".join(mark.products), job.steps[target].yields
    return f"needs {wanted}, and '{target}' yields {given}. {suggest(target, fitting)}"


def _expand(name: str, step: Step, groups: dict[str, list[Node]]) -> Iterator[Node]:
    """A step that takes one repeated input is repeated with it. A list input takes all the members."""
    inputs = {
        field: [node for given in _names(link) for node in _members(f"steps.{name}.{field}", given, groups)]
        for field, _, link in step.links()
    }
    paired = [field for field, _, link in step.links() if isinstance(link, str) and len(inputs[field]) > 1]
    members = step.members()
    counts = {len(members), *(len(inputs[field]) for field in paired)} - {1}
    if len(counts) > 1:
        raise InputError(
            f"steps.{name}: it and its inputs are repeated {' and '.join(map(str, sorted(counts)))} times."
        )
    count = max(counts, default=1)
    for index in range(count):
        own = inputs | {field: [inputs[field][index]] for field in paired}
        yield Node(f"{name}[{index + 1}]" if count > 1 else name, members[index % len(members)], own)


def _members(place: str, given: str, groups: dict[str, list[Node]]) -> list[Node]:
    if given in groups:
        return groups[given]
    named = {node.name: node for node in groups[given.partition("[")[0]]}
    if given not in named:
        raise InputError(f"{place}: there is no member '{given}'. {suggest(given, named)}")
    return [named[given]]
