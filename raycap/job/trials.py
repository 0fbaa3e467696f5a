"""Sweep trials that run the job itself, with some of its settings changed."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from raycap.engine.runtime import Runtime
from raycap.errors import InputError, RaycapError
from raycap.job.execute import Executor
from raycap.job.files import overridden
from raycap.job.fingerprints import Fingerprints
from raycap.job.graph import build_graph
from raycap.job.ledger import Ledger, Outcome
from raycap.job.plan import Plan, make_plan
from raycap.job.schema import validate
from raycap.job.space import Optimiser, Values
from raycap.progress import Meter, Progress
from raycap.steps.base import Node
from raycap.steps.training import TrainingStep
from raycap.store.folder import Folder


@dataclass(frozen=True)
class Experiment:
    """A job, and the one score of it that a sweep maximises."""

    document: Mapping[str, Any]
    step: str
    metric: str
    split: str
    varied: frozenset[str]
    """The nodes that the swept settings reach."""
    prints: Fingerprints
    store: Folder

    def plan(self, values: Values) -> Plan:
        """Its last node is the one that scores."""
        job = validate(overridden(self.document, values))
        graph = build_graph(job)
        if self.step not in graph.scorers:
            raise InputError(f"With {values}, the job has no step '{self.step}' to score.")
        plan = make_plan(job, graph, {graph.scorers[self.step]: [self.split]}, self.prints, self.store)
        plan.require_sound()
        return plan

    def trainers(self, plan: Plan) -> list[Node]:
        return [
            node for node in plan.nodes if node.name in self.varied and isinstance(node.step, TrainingStep)
        ]


def run_trial(
    experiment: Experiment, proposal: tuple[int, Values], report: Callable[[int, float], None]
) -> float:
    """Runs inside a Tune trial. Whatever other trials have stored is found, not redone."""
    from raycap.engine.tune import claim

    plan = experiment.plan(proposal[1])
    watched = {node.name: report for node in experiment.trainers(plan)[:1]}
    with Runtime() as runtime:
        Executor(
            plan,
            runtime,
            Progress(shown=False),
            hold=lambda key: claim(key, lambda: time.sleep(1)),
            on_epoch=watched,
            side_by_side=False,
        ).run()
    score = plan.nodes[-1].rows[experiment.split].facts["metrics"][experiment.metric]
    if score is None:
        raise InputError(f"No image of the {experiment.split} split counts toward {experiment.metric}.")
    return float(score)


@dataclass
class TrialSearch:
    """Proposes the trials that the ledger lacks, from a fixed list or from Optuna."""

    source: Sequence[Values] | Optimiser
    numbers: Iterator[int]
    ledger: Ledger
    meter: Meter

    def ask(self) -> tuple[int, Values] | None:
        if (number := next(self.numbers, None)) is None:
            return None
        return number, self.source.ask(number) if isinstance(self.source, Optimiser) else self.source[number]

    def tell(self, proposal: tuple[int, Values], outcome: Any) -> None:
        if isinstance(outcome, RaycapError):
            entry = Outcome(*proposal, None, "failed", str(outcome))
        else:
            entry = Outcome(*proposal, outcome, "stopped" if outcome is None else "done")
        if isinstance(self.source, Optimiser):
            self.source.tell(entry.trial, entry.score)
        self.ledger.add([entry])
        self.meter.update(len(self.ledger.outcomes))
