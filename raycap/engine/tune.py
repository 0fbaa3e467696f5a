"""The one sweep driver: Ray Tune runs trials that a `Search` proposes."""

import os
import pickle
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any, NamedTuple, Protocol

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from raycap.engine.cluster.lost_nodes import Shortage, beside_caller
from raycap.engine.crash_notes import IN_TRIAL, TRIES, free_reservation
from raycap.engine.failures import Cancelled, explain
from raycap.engine.resources import Placement
from raycap.environment import variables
from raycap.errors import RaycapError
from raycap.plugins.loading import with_code

ReportEpoch = Callable[[int, float], None]
Trial = Callable[[Any, Any, ReportEpoch], Any]
"""Takes the shared value, one proposal, and a way to report each epoch's validation loss."""

# Tune keeps its state in the process, so steps that run side by side take turns at it.
_ONE_TUNER = Lock()


class Search(Protocol):
    """Lives on the driver."""

    def ask(self) -> Any | None:
        """The next proposal, or None when there are no more."""

    def tell(self, proposal: Any, outcome: Any) -> None:
        """`outcome` is what the trial returned, a `RaycapError` if it failed, or None if ASHA stopped it."""


@dataclass(frozen=True)
class Halving:
    """ASHA's settings."""

    grace_epochs: int
    reduction: int


def run_trials(
    search: Search,
    trial: Trial,
    shared: Any,
    at_once: int,
    cpus: float,
    halving: Halving | None = None,
    gpus: float = 0,
) -> None:
    """Trials run on reused actors, and read `shared` from the object store without a copy.

    A trial that starts Ray work of its own takes `cpus=0`, so that trials never starve their own workers.
    A trial whose process dies is run again.
    """
    if os.environ.get(IN_TRIAL):
        # Tune cannot run inside one of its own trials.
        while (proposal := search.ask()) is not None:
            search.tell(proposal, trial(shared, proposal, lambda epoch, loss: None))
        return
    searcher = _Adapter(search)
    stops = beside_caller(_Stops).remote() if halving else None
    scheduler = _GentleAsha(halving, stops) if halving else None
    shortage = Shortage(Placement(1, cpus, gpus)) if cpus else None
    options = {
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_MAX_PENDING_TRIALS_PG": str(at_once),
    }
    with _ONE_TUNER, TemporaryDirectory() as scratch, variables(options):
        tune.Tuner(
            tune.with_resources(
                tune.with_parameters(_trial, trial=trial, shared=with_code(shared), stops=stops),
                {"cpu": cpus, "gpu": gpus} if cpus else {"cpu": 0, "memory": 2**20},
            ),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=scheduler,
                num_samples=-1,
                max_concurrent_trials=at_once,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(
                storage_path=scratch,
                verbose=0,
                stop=_Stranded(shortage, searcher) if shortage else None,
            ),
        ).fit()
    if searcher.error is not None:
        raise searcher.error


def _trial(config: dict[str, Any], trial: Trial, shared: Any, stops: Any) -> None:
    os.environ[IN_TRIAL] = name = tune.get_context().get_trial_id()

    def report(epoch: int, loss: float) -> None:
        # `report` returns once the scheduler has seen the result.
        tune.report({"epoch": epoch, "loss": loss})
        if stops is not None and ray.get(stops.has.remote(name)):
            raise Cancelled

    try:
        outcome = trial(shared, pickle.loads(config["proposal"]), report)
    except Cancelled:
        outcome = None
    except Exception as error:
        traceback.print_exc()
        outcome = explain(error, "A trial")
    tune.report({"outcome": pickle.dumps(outcome)})


class _Stops:
    """The trials that have been asked to stop."""

    def __init__(self) -> None:
        self.trials: set[str] = set()

    def add(self, trial: str) -> None:
        self.trials.add(trial)

    def has(self, trial: str) -> bool:
        return trial in self.trials


class _Stranded(tune.Stopper):
    """Ends a search for whose trials the cluster has lost its nodes."""

    def __init__(self, shortage: Shortage, searcher: "_Adapter") -> None:
        self.shortage, self.searcher = shortage, searcher

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        if lasted := self.shortage.has_lasted():
            self.searcher.error = self.searcher.error or self.shortage.error()
        return lasted


class _GentleAsha(ASHAScheduler):
    """Asks a trial to stop. Were Tune to kill it, its training workers' resources would stay reserved."""

    def __init__(self, halving: Halving, stops: Any) -> None:
        rungs = {"grace_period": halving.grace_epochs, "reduction_factor": halving.reduction}
        super().__init__("epoch", "loss", "min", max_t=2**20, **rungs)
        self.stops = stops

    def on_trial_result(self, controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if super().on_trial_result(controller, trial, result) == self.STOP:
            ray.get(self.stops.add.remote(trial.trial_id))
        return str(self.CONTINUE)


class _Try(NamedTuple):
    proposal: Any
    number: int


class _Adapter(Searcher):
    def __init__(self, search: Search) -> None:
        super().__init__()
        self.search = search
        self.running: dict[str, _Try] = {}
        self.again: list[_Try] = []
        self.error: Exception | None = None

    def suggest(self, trial_id: str) -> Any:
        if self.error:
            return Searcher.FINISHED
        attempt = self.again.pop() if self.again else _Try(self.search.ask(), 1)
        if attempt.proposal is None:
            # Tune never asks again after FINISHED, and a running trial may yet die.
            return None if self.running else Searcher.FINISHED
        self.running[trial_id] = attempt
        return {"proposal": pickle.dumps(attempt.proposal)}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        proposal, tries = self.running.pop(trial_id)
        if not error and result and "outcome" in result:
            outcome = pickle.loads(result["outcome"])
        else:
            free_reservation(trial_id)
            # Tune's own retries miss a trial whose reused process dies just before it starts.
            if tries < TRIES:
                self.again.append(_Try(proposal, tries + 1))
                return
            outcome = RaycapError(f"The trial's process died {TRIES} times.")
        try:
            self.search.tell(proposal, outcome)
        except Exception as failure:  # Tune would wrap it beyond recognition.
            self.error = self.error or failure

    def save(self, checkpoint_path: str) -> None:
        """A search keeps its own record in the store."""
        with open(checkpoint_path, "wb"):
            pass

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its searcher for a restore that is never asked for.
        return {}
