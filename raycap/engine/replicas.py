"""Keeps copies of a model up on Ray Serve, which starts another for each that dies."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4

from raycap.engine import ray_internals
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import DeviceName, Placement, Resources
from raycap.errors import InputError, RaycapError

Load = Callable[[Placement], tuple[Callable[[Any], Any], bool]]
"""Runs once in each replica. Gives the function that answers its calls, and whether those may overlap."""

OVERLAPPING_CALLS = 8
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class ReplicaDied(Exception):
    """During a call, which another replica may be given."""


class _Replica:
    def __init__(self, load: Load, placement: Placement) -> None:
        ray_internals.keep_replica_on_loopback()
        self.work, may_overlap = load(placement)
        self.threads = ThreadPoolExecutor(OVERLAPPING_CALLS) if may_overlap else None

    async def calls_at_once(self) -> int:
        return OVERLAPPING_CALLS if self.threads else 1

    async def __call__(self, given: Any) -> Any:
        return (
            await asyncio.wrap_future(self.threads.submit(self.work, given))
            if self.threads
            else self.work(given)
        )


class Replicas:
    def __init__(self, name: str, handle: Any) -> None:
        self.name, self.handle = name, handle
        self.calls_at_once: int = handle.calls_at_once.remote().result()
        """How many calls each replica can work on."""

    async def call(self, given: Any) -> Any:
        """While no replica is up, it waits for one."""
        from ray.exceptions import RayActorError

        try:
            return await self.handle.remote(given)
        except RayActorError as error:
            raise ReplicaDied from error

    def running(self) -> int:
        from ray import serve

        (deployment,) = serve.status().applications[self.name].deployments.values()
        return int(deployment.replica_states.get("RUNNING", 0))


@contextmanager
def replicated(
    load: Load, count: int, device: DeviceName, address: str | None, log: Path
) -> Iterator[Replicas]:
    """Serve's own HTTP proxy is not started: it takes in a body of any size, and has no retry."""
    name = f"raycap-{uuid4().hex[:8]}"
    with Runtime(address, log) as runtime, ExitStack() as stack:
        cluster = runtime.cluster
        from ray import serve

        try:
            placement = cluster.place("inference", Resources(workers=count), device)
        except InputError as error:
            raise InputError(f"Serving {error}. Ask for fewer replicas.") from None
        deployment = serve.deployment(
            _Replica,
            name="model",
            num_replicas=count,
            ray_actor_options={"num_cpus": placement.cpus, "num_gpus": placement.gpus},
            max_ongoing_requests=count * OVERLAPPING_CALLS + 1,
            max_constructor_retry_count=count,
            health_check_period_s=2,
            graceful_shutdown_wait_loop_s=0.1,
            logging_config=_QUIET,
        )
        stack.callback(_leave, name, serve.status())
        serve.start(proxy_location="Disabled", logging_config=_QUIET)
        try:
            handle = serve.run(deployment.bind(load, placement), name=name, route_prefix=None)
        except RuntimeError as error:
            # The error names only the deployment, whose status ends with the replica's own traceback.
            told = [each.message for each in serve.status().applications[name].deployments.values()]
            cause = "\n".join([str(error), *told]).strip().splitlines()[-1]
            raise RaycapError(f"The model did not load: {cause}") from error
        yield Replicas(name, handle)


def _leave(name: str, before: Any) -> None:
    """A cluster that outlives the server is left as it was."""
    from ray import serve

    serve.delete(name)
    if not (before.proxies or before.applications or serve.status().applications):
        serve.shutdown()
