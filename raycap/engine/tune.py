"""The one sweep driver: Ray Tune runs trials that a `Search` proposes."""

import os
import pickle
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any, Protocol
from unittest import mock

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from raycap.engine.failures import explain
from raycap.errors import RaycapError

ReportEpoch = Callable[[int, float], None]
Trial = Callable[[Any, Any, ReportEpoch], Any]
"""Takes the shared value, one proposal, and a way to report each epoch's validation loss."""

_IN_TRIAL = "RAYCAP_IN_TRIAL"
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
    search: Search, trial: Trial, shared: Any, at_once: int, cpus: float, halving: Halving | None = None
) -> None:
    """Trials run on reused actors, and read `shared` from the object store without a copy.

    A trial that starts Ray work of its own takes `cpus=0`, so that trials never starve their own workers.
    """
    if os.environ.get(_IN_TRIAL):
        # Tune cannot run inside one of its own trials.
        while (proposal := search.ask()) is not None:
            search.tell(proposal, trial(shared, proposal, lambda epoch, loss: None))
        return
    searcher = _Adapter(search)
    scheduler = halving and ASHAScheduler(
        "epoch",
        "loss",
        "min",
        max_t=2**20,
        grace_period=halving.grace_epochs,
        reduction_factor=halving.reduction,
    )
    options = {
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
        "TUNE_DISABLE_SIGINT_HANDLER": "1",
        "TUNE_MAX_PENDING_TRIALS_PG": str(at_once),
    }
    with _ONE_TUNER, TemporaryDirectory() as scratch, mock.patch.dict(os.environ, options):
        tune.Tuner(
            tune.with_resources(
                tune.with_parameters(_trial, trial=trial, shared=shared),
                {"cpu": cpus} if cpus else {"cpu": 0, "memory": 2**20},
            ),
            tune_config=tune.TuneConfig(
                search_alg=searcher,
                scheduler=scheduler,
                num_samples=-1,
                max_concurrent_trials=at_once,
                reuse_actors=True,
            ),
            run_config=tune.RunConfig(storage_path=scratch, verbose=0),
        ).fit()
    if searcher.error is not None:
        raise searcher.error


def _trial(config: dict[str, Any], trial: Trial, shared: Any) -> None:
    # A stopped trial needs a moment to end its training workers before its actor is reused.
    os.environ |= {_IN_TRIAL: "1", "TUNE_FUNCTION_THREAD_TIMEOUT_S": "120"}
    try:
        outcome = trial(
            shared,
            pickle.loads(config["proposal"]),
            lambda epoch, loss: tune.report({"epoch": epoch, "loss": loss}),
        )
    except Exception as error:
        traceback.print_exc()
        outcome = explain(error, "A trial")
    tune.report({"outcome": pickle.dumps(outcome)})


class _Adapter(Searcher):
    def __init__(self, search: Search) -> None:
        super().__init__()
        self.search = search
        self.running: dict[str, Any] = {}
        self.error: Exception | None = None

    def suggest(self, trial_id: str) -> Any:
        proposal = None if self.error else self.search.ask()
        if proposal is None:
            return Searcher.FINISHED
        self.running[trial_id] = proposal
        return {"proposal": pickle.dumps(proposal)}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        outcome: Any = RaycapError("The trial's process died.") if error else None
        if result and "outcome" in result:
            outcome = pickle.loads(result["outcome"])
        try:
            self.search.tell(self.running.pop(trial_id), outcome)
        except Exception as failure:  # Tune would wrap it beyond recognition.
            self.error = self.error or failure

    def save(self, checkpoint_path: str) -> None:
        """A search keeps its own record in the store."""
        with open(checkpoint_path, "wb"):
            pass

    def __getstate__(self) -> dict[str, Any]:
        # Tune pickles its searcher for a restore that is never asked for.
        return {}


@contextmanager
def claim(name: str, wait: Callable[[], None]) -> Iterator[None]:
    """Hold a name against every other trial. It is freed when its holder dies."""
    while True:
        with suppress(ray.exceptions.RaySystemError, ValueError):
            held = ray.util.placement_group([{"memory": 1}], name=name)
            break
        wait()
    try:
        yield
    finally:
        ray.util.remove_placement_group(held)
