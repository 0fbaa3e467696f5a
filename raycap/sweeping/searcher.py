"""Decides where a sweep's configurations are scored: in this process, in forks of it, or on Ray Tune.

Trials that call an endpoint take turns, unless the job sets `at_once`. A resumed Optuna search keeps its
finished trials, but goes on to other values than an unbroken one would have.
"""

import math
import time
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial

from raycap.api.run import execute
from raycap.engine import local
from raycap.engine.forks import map_on_forks
from raycap.engine.resources import Cluster, Machine, Placement
from raycap.errors import RaycapError
from raycap.job.plan import Plan
from raycap.job.spec.schema import Sweep
from raycap.job.workspace import Workspace
from raycap.steps.core.contract import Node
from raycap.sweeping.experiment import Experiment
from raycap.sweeping.in_memory.board import Board
from raycap.sweeping.ledger import Ledger
from raycap.sweeping.seating import Seating
from raycap.sweeping.space import Optimiser, Values
from raycap.sweeping.standings import Standings
from raycap.sweeping.trials import InPlace, TrialSearch, run_job

# Enough blocks that workers finish together and a crash loses little, and so few that trials cost nothing.
_BLOCKS_PER_WORKER = 4
_LARGEST_BLOCK = 1000
# Optuna learns only from finished blocks, so its blocks are small.
_OPTUNA_BLOCK = 16
RAY_REPAYS_SECONDS = 30.0
"""Starting Ray and Tune takes over ten, so less scoring than this stays in the calling process."""
FORKS_REPAY_SECONDS = 2.0


@dataclass
class Searcher:
    experiment: Experiment
    settings: Sweep
    plan: Plan
    workspace: Workspace
    _trials: int = 0

    @cached_property
    def board(self) -> Board | None:
        """Runs the steps that no swept setting reaches, and loads their results if the sweep is in memory."""
        fixed = [node for node in self.plan.nodes if node.name not in self.experiment.varied]
        executor, _ = execute(replace(self.plan, nodes=fixed), self.workspace)
        return executor.reading(lambda: self.experiment.board(self.plan, list(self.settings.space)))

    def search(
        self, listed: Sequence[Values] | None, missing: list[int], ledger: Ledger, standings: Standings
    ) -> None:
        """Without a list, Optuna proposes the configurations."""
        progress, self._trials = self.workspace.progress, len(missing)
        # A cluster that cannot hold a trial says so before any step has run.
        at_once = 0 if self.experiment.reach or self._may_decode_here() else self._room(len(missing))
        board = self.board
        finished = [(outcome.values, outcome.score) for _, outcome in sorted(ledger.outcomes.items())]
        source = Optimiser(self.settings, finished) if listed is None else listed
        with progress.meter("sweep", len(finished) + len(missing), "configurations") as meter:
            meter.update(len(finished), standings.add(ledger.outcomes.values()))
            search = TrialSearch(source, iter(missing), 1, ledger, meter, standings)
            left = len(missing)
            if board is None:
                if left := self._decode_here(search, left) if self._may_decode_here() else left:
                    self._run_jobs(search, left, min(at_once, left) or self._room(left))
            else:
                self._score(board, search, left)

    def _score(self, board: Board, search: TrialSearch, count: int) -> None:
        runtime, forks = self.workspace.runtime, min(self.settings.at_once or count, local.cores())
        # A Ray of this command's own would have no more cores than forks have. Optuna's blocks are too small.
        if forks > 1 and runtime.is_alone and not isinstance(search.source, Optimiser):
            if left := _here(board, search, count, FORKS_REPAY_SECONDS):
                search.block_size = _block_size(search, left, forks)
                with closing(map_on_forks(board.score_block, iter(search.ask, None), forks)) as scored:
                    for block, scores in scored:
                        search.tell(block, scores)
        elif left := count if runtime.address else _here(board, search, count, RAY_REPAYS_SECONDS):
            self._score_on_ray(board, search, left)

    def _may_decode_here(self) -> bool:
        runtime = self.workspace.runtime
        return self.experiment.decodes_only(self.plan) and runtime.can_do_without_ray(self.plan.job.device)

    def _decode_here(self, search: TrialSearch, count: int) -> int:
        """Runs trials in turn on all cores, until the rest would repay Ray. Returns how many are left."""
        self.workspace.runtime.hush()
        in_place, done = InPlace({}, local.cores()), 0
        began = time.monotonic()
        while block := search.ask():
            try:
                with local.as_a_worker("A trial"):
                    scores = run_job(self.experiment, block, None, self.workspace.usage.notes, in_place)
            except RaycapError as error:
                search.tell(block, error)
            else:
                search.tell(block, scores)
            done += 1
            if min(self.settings.at_once or count, count - done) > 1 and local.repays_ray(
                time.monotonic() - began, done, count
            ):
                break
        return count - done

    def _most(self, count: int) -> int:
        return min(self.settings.at_once or count, count, int(self.workspace.runtime.cluster.cpus))

    def _placed(self) -> dict[Node, Placement]:
        return self.plan.placements(self.experiment.trial_nodes(self.plan), self.workspace.runtime.cluster)

    def _room(self, count: int) -> int:
        """How many trials that run the job go side by side."""
        placed, most = self._placed(), self._most(count)
        if not self.settings.at_once and any(node.step.calls_endpoint() for node in placed):
            most = 1  # Each trial would use the endpoint's whole `concurrency`.
        return _fitting([self._seat] if self._seat else placed.values(), self.workspace.runtime.cluster, most)

    @cached_property
    def _seat(self) -> Placement | None:
        """What a trial takes, if it does the work in its own process."""
        seating = Seating(self.experiment, self.settings, self._placed(), self.workspace.runtime.cluster)
        if self.experiment.decodes_only(self.plan):
            return seating.for_decoding()
        return seating.for_training(self._trials)

    def _run_jobs(self, search: TrialSearch, count: int, at_once: int) -> None:
        from raycap.engine.tune import Halving, run_trials

        asha, own, in_place = self.settings.asha, self._seat, None
        if own:
            in_place = InPlace(None, own.threads, Machine(own.cpus, math.ceil(own.gpus)))
        trial = partial(run_job, notes=self.workspace.usage.notes, in_place=in_place)
        halving = Halving(asha.grace_epochs, asha.reduction) if asha else None
        self._announce(search, count, at_once)
        run_trials(
            search, trial, self.experiment, at_once, own.cpus if own else 0, halving, own.gpus if own else 0
        )

    def _score_on_ray(self, board: Board, search: TrialSearch, count: int) -> None:
        at_once = self._most(count)
        from raycap.engine.tune import run_trials

        search.block_size = _block_size(search, count, at_once)
        self._announce(search, count, at_once)
        run_trials(search, Board.score_block, board, at_once, cpus=1)

    def _announce(self, search: TrialSearch, count: int, at_once: int) -> None:
        pace = f"{at_once} trials at once" if at_once > 1 else "one trial at a time"
        size = f"{count:,} configuration{'s' * (count != 1)}, {search.block_size:,} in a trial"
        self.workspace.progress.say(f"sweep: {size}, {pace}")


def _block_size(search: TrialSearch, count: int, workers: int) -> int:
    largest = _OPTUNA_BLOCK if isinstance(search.source, Optimiser) else _LARGEST_BLOCK
    return min(largest, math.ceil(count / (_BLOCKS_PER_WORKER * workers)))


def _here(board: Board, search: TrialSearch, count: int, seconds: float) -> int:
    """Scores configurations until the rest would take over `seconds`. Returns how many are left.

    Blocks begin small, because one configuration may take seconds.
    """
    largest, left, spent = _block_size(search, count, 2), count, 0.0
    while block := search.ask():
        began = time.process_time()
        scores = board.score_block(block)
        spent, left = spent + time.process_time() - began, left - len(block)
        search.tell(block, scores)
        search.block_size = min(2 * search.block_size, largest)
        # The first configurations are the slowest, because later ones reuse their steps.
        if spent > seconds / 10 and spent / (count - left) * left > seconds:
            break
    return left


def _fitting(placements: Collection[Placement], cluster: Cluster, most: int) -> int:
    """As many trials as could all be in their most demanding step together, so that none waits on another."""
    room = 1
    while room < most and all(cluster.holds([placement] * (room + 1)) for placement in placements):
        room += 1
    return room
