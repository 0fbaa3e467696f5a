"""A sweep's trials: what proposes them, and the kind that runs the job itself."""

import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from raycap.engine.cluster.runtime import Runtime
from raycap.engine.kept_models import keeping
from raycap.engine.resources import Cluster, Machine
from raycap.errors import InputError, RaycapError
from raycap.job.executor import Executor
from raycap.pipeline.runner import Runner
from raycap.progress import Meter, Progress
from raycap.storage_retries import StorageError
from raycap.store.usage import Notes
from raycap.sweeping.experiment import Experiment
from raycap.sweeping.ledger import Ledger, Outcome
from raycap.sweeping.space import Optimiser, Values
from raycap.sweeping.standings import Standings

Block = list[tuple[int, Values]]
"""The numbered configurations of one trial."""

_loaded: dict[Hashable, Any] = {}
"""What this process's trials have loaded."""


class InPlace(NamedTuple):
    """A trial that does its work in its own process, on the models that earlier trials have loaded."""

    models: dict[Hashable, Any] | None = None
    """By default they last as long as the process."""
    threads: int | None = None
    machine: Machine | None = None
    """What the trial was given. Its trainings then have one worker, whatever else the cluster has."""


def run_job(
    experiment: Experiment,
    block: Block,
    report: Callable[[int, float], None] | None,
    notes: Notes | None = None,
    in_place: InPlace | None = None,
) -> list[float]:
    """A trial of one configuration. Whatever other trials have stored is found, not redone."""
    # Tune starts a trial in a folder of its own. On another node, only absolute paths can work.
    with suppress(OSError):
        os.chdir(experiment.folder)
    plan = experiment.plan(block[0][1])
    if notes is not None:
        notes.need(plan.identities)
    watched = {node.name: report for node in experiment.trainers(plan)[:1] if report}
    models = _loaded if in_place is None or in_place.models is None else in_place.models
    with Runtime() as runtime, keeping(models, drops=False) if in_place else nullcontext():
        runner = Runner(runtime, "trial", in_place.threads) if in_place else Runner(runtime)
        own = Cluster((in_place.machine,)) if in_place and in_place.machine else None
        Executor(plan, runtime, Progress(shown=False), watched, False, runner, trains_on=own).run()
    score = plan.nodes[-1].rows[experiment.split].facts["metrics"][experiment.metric]
    if score is None:
        raise InputError(f"No image of the {experiment.split} split counts toward {experiment.metric}.")
    return [score]


@dataclass
class TrialSearch:
    """Proposes the configurations that the ledger lacks, from a fixed list or from Optuna."""

    source: Sequence[Values] | Optimiser
    numbers: Iterator[int]
    block_size: int
    ledger: Ledger
    meter: Meter
    standings: Standings

    def ask(self) -> Block | None:
        propose = self.source.ask if isinstance(self.source, Optimiser) else self.source.__getitem__
        return [(number, propose(number)) for number in islice(self.numbers, self.block_size)] or None

    def tell(self, proposal: Block, outcome: Any) -> None:
        if isinstance(outcome, StorageError):
            # It says nothing of the configuration, and a winner among the rest would be a wrong one.
            raise outcome
        scores = outcome if isinstance(outcome, list) else [outcome] * len(proposal)
        entries = [
            Outcome(*configuration, None, "failed", str(score))
            if isinstance(score, RaycapError)
            else Outcome(*configuration, score, "stopped" if score is None else "done")
            for configuration, score in zip(proposal, scores, strict=True)
        ]
        if isinstance(self.source, Optimiser):
            for entry in entries:
                self.source.tell(entry.trial, entry.score)
        self.ledger.add(entries)
        self.meter.update(len(self.ledger.outcomes), self.standings.add(entries))
