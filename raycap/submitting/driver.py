"""The process that Ray starts for a submitted job. It checks the order against the cluster, and runs it.

Nothing but the standard library is imported until the cluster is known to have the rest.
"""

import json
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import raycap
from raycap.engine.cluster.logs import hidden, hiding
from raycap.errors import InputError, RaycapError
from raycap.plugins.loading import receive
from raycap.plugins.source import Code
from raycap.submitting.package import Order, emit, read_order, unmet

OLDEST_PYTHON = (3, 11)
Outcome = dict[str, Any]


def _job(order: Order) -> Callable[[], Outcome]:
    from raycap.submitting.preflight import require_runnable

    receive(Code(**each) for each in order.code)
    require_runnable(order)
    watched = {"watch": partial(emit, "sweep")} if order.command == "sweep" else {}
    return partial(getattr(raycap, order.command), order.job, **order.options, **watched)


def _prediction(order: Order) -> Callable[[], Outcome]:
    from raycap.submitting.preflight import require_predictable

    receive(Code(**each) for each in order.code)
    require_predictable(order)
    return partial(raycap.predict, **order.job, **order.options, address=os.environ["RAY_ADDRESS"])


def _benchmark(order: Order) -> Callable[[], Outcome]:
    from raycap.engine.cluster.remote_calls import on_a_worker
    from raycap.engine.cluster.runtime import joined_cluster
    from raycap.engine.resources import Resources

    try:
        placement = joined_cluster().place("inference", Resources(**order.job))
    except InputError as error:
        raise InputError(f"The benchmark {error}.") from None
    return partial(on_a_worker, partial(_measure, order.name), placement)


def _measure(name: str) -> Outcome:
    # A benchmark that uses Ray starts one of its own.
    env = {key: value for key, value in os.environ.items() if not key.startswith("RAY_")}
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", name, "--json"], stdout=subprocess.PIPE, env=env
    )
    if done.returncode:
        raise RaycapError(f"The benchmark failed with status {done.returncode}. The job's log says why.")
    return dict(json.loads(done.stdout))


COMMANDS: dict[str, Callable[[Order], Callable[[], Outcome]]] = {
    "run": _job,
    "sweep": _job,
    "bench": _job,
    "predict": _prediction,
    "benchmark": _benchmark,
}
"""Each makes its quick checks, and returns the work."""


def require_versions(order: Order) -> None:
    if sys.version_info[:2] < OLDEST_PYTHON:
        faults = ["it has Python {}.{}, and raycap needs {}.{}".format(*sys.version_info[:2], *OLDEST_PYTHON)]
    else:
        faults = unmet(order.requires)
    if faults:
        lines = ["The cluster cannot run this raycap:", *(f"  {fault}" for fault in faults)]
        raise InputError("\n".join([*lines, "Install raycap on its nodes, or use the image in cluster/."]))


@contextmanager
def _joined(order: Order, secrets: dict[str, str]) -> Iterator[None]:
    """Fills `secrets`."""
    from raycap.engine.cluster import job_secrets
    from raycap.engine.cluster.runtime import joined_ray

    with ExitStack() as stack:
        setup = dict(job_secrets.WORKER_SETUP) if order.secrets else None
        stack.enter_context(joined_ray(os.environ["RAY_ADDRESS"], runtime_env=setup, logging_level="warning"))
        # `raycap stop` is then Ctrl-C. Ray has just set a handler of its own.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        if order.secrets:
            secrets |= job_secrets.receive(partial(emit, "key"))
            stack.enter_context(job_secrets.shared(secrets))
        yield


def main() -> int:
    secrets: dict[str, str] = {}
    try:
        order = read_order()
        require_versions(order)
        with _joined(order, secrets), hiding(secrets):
            work = COMMANDS[order.command](order)
            emit("accepted", True)
            outcome = work()
        emit("outcome", outcome)
        return 0 if outcome.get("runnable", True) else 2
    except KeyboardInterrupt:
        message, status = "The job was interrupted. Submit it again to resume.", 1
    except RaycapError as error:
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        status = 2 if isinstance(error, InputError) else 1
    except Exception as error:
        print(hidden(traceback.format_exc(), secrets), file=sys.stderr)
        message, status = f"{type(error).__name__}: {error}", 1
    emit("error", hidden(message, secrets))
    return status


if __name__ == "__main__":
    sys.exit(main())
