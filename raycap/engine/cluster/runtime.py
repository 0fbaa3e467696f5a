"""Starts an embedded Ray that talks to nothing but loopback, or joins a cluster."""

import os
import secrets
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib import import_module
from pathlib import Path
from threading import Event
from typing import Any, Self

from raycap.engine import ray_internals
from raycap.engine.cluster.logs import diverted
from raycap.engine.local import cores, may_have_gpus
from raycap.engine.resources import Cluster
from raycap.environment import variables
from raycap.errors import InputError, RaycapError

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
ON_LOOPBACK = _ALWAYS | {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_worker_niceness": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Reconciliation asks the dashboard, and there is none.
    "RAY_TRAIN_ENABLE_STATE_ACTOR_RECONCILIATION": "0",
}
# Rows live in the store, so Ray's object store only ever holds a few shards and score matrices.
_OBJECT_STORE_SHARE = 0.1
_CONNECT_SECONDS = 10


@contextmanager
def embedded_ray(cpus: int | None = None, gpus: int | None = None) -> Iterator[None]:
    """A private Ray on this machine. It listens on loopback, asks nothing of the network, and writes
    nothing to the home folder."""
    # With a token in the environment, Ray does not save one under ~/.ray. It is kept for the life of
    # the process, because Ray reads it only once.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    with variables(ON_LOOPBACK):
        import psutil
        import ray

        with ray_internals.on_this_machine_only():
            with ray_internals.without_api_server(), _starting():
                started = ray.init(
                    address="local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    include_dashboard=False,
                    object_store_memory=min(
                        int(psutil.virtual_memory().available * _OBJECT_STORE_SHARE), 2**34
                    ),
                )
            try:
                yield
            finally:
                ray.shutdown()
                _remove_session(Path(started.address_info["session_dir"]))


def _remove_session(folder: Path) -> None:
    """Ray leaves its logs, and any objects that it spilled, in the temporary folder for good."""
    with suppress(OSError):
        if (latest := folder.with_name("session_latest")).resolve() == folder.resolve():
            latest.unlink()
    shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # Ray gives each of its parts 15 seconds to come up, and raises a bare Exception.
        raise RaycapError(f"Ray did not start: {error} If the machine is very busy, try again.") from error


@contextmanager
def joined_ray(address: str, **options: Any) -> Iterator[None]:
    """`options` are those of `ray.init`."""
    if "://" in address:
        raise InputError(
            f"--address takes a cluster's HOST:PORT, or `auto` on one of its nodes, not {address}. "
            "From another machine, use `raycap submit`."
        )
    with variables(_ALWAYS):
        import ray

        try:
            if address != "auto":
                # Ray itself would retry a dead address for minutes.
                host, _, port = address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
            ray.init(address=address, **options)
        except (
            OSError,
            ValueError,
            OverflowError,
            RuntimeError,
            ray.exceptions.AuthenticationError,
        ) as error:
            raise InputError(f"Cannot join a Ray cluster at {address}: {error}") from error
        try:
            yield
        finally:
            ray.shutdown()


@contextmanager
def _joined_with_hub_token(address: str) -> Iterator[None]:
    """A cluster's workers have the environment of their nodes, and the models are downloaded there."""
    from huggingface_hub import constants, get_token

    from raycap.engine.cluster import job_secrets

    token = None if constants.HF_HUB_DISABLE_IMPLICIT_TOKEN else get_token()
    with (
        joined_ray(address, runtime_env=dict(job_secrets.WORKER_SETUP) if token else None),
        ExitStack() as stack,
    ):
        if token:
            # With its hub, so that a mirror's token goes to no other.
            stack.enter_context(job_secrets.shared({"HF_TOKEN": token, "HF_ENDPOINT": constants.ENDPOINT}))
        yield


class Runtime:
    """Starts Ray on first need, so a job that is stored or small never pays for it.

    A Ray that the caller has started is used as it is, and left running.
    """

    def __init__(self, address: str | None = None, log: Path | None = None) -> None:
        self.address, self.log = address or os.environ.get("RAY_ADDRESS"), log
        self.cancelled = Event()
        self.libraries = ["data", "train", "tune"]
        """Those of Ray's that the command may use. Each takes a while to import."""
        self._open, self._embedded, self._hushed = ExitStack(), False, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.cancelled.set()
        self._open.close()

    @property
    def may_work_here(self) -> bool:
        """`--address local` asks for Ray, however small the work."""
        return self.address != "local"

    @property
    def is_own_machine(self) -> bool:
        """Whether all the work is done on this machine, with or without an embedded Ray."""
        return self.address is None and (self._embedded or not _has_ray())

    @property
    def is_alone(self) -> bool:
        """Whether it is done here, and Ray has not been started."""
        return self.address is None and not _has_ray()

    @property
    def has_ray(self) -> bool:
        return _has_ray()

    def can_do_without_ray(self, device: str) -> bool:
        """Only Ray counts GPUs, so a job that may use one needs it."""
        return self.is_alone and (device == "cpu" or not may_have_gpus())

    def hush(self) -> None:
        """From here on, what libraries print goes to the log."""
        if not self._hushed:
            self._hushed = True
            self._open.enter_context(variables(_ALWAYS))
            if self.log is not None:
                self._open.enter_context(diverted(self.log))

    def start(self) -> Cluster:
        """The first call must come from the main thread, with which an embedded Ray's processes end."""
        return self.cluster

    @cached_property
    def cluster(self) -> Cluster:
        self.hush()
        # Ray reads some of its settings on import, so the first import is left to what starts it.
        if not _has_ray():
            self._embedded = self.address in (None, "local")
            self._open.enter_context(
                embedded_ray(cores()) if self._embedded else _joined_with_hub_token(str(self.address))
            )
        # Steps run side by side on threads, and Ray's libraries import each other in circles.
        for module in self.libraries:
            import_module(f"raycap.engine.{module}")
        return joined_cluster()


def _has_ray() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def joined_cluster() -> Cluster:
    """The nodes of the Ray that this process has joined, with those that its autoscaler may start."""
    import ray

    from raycap.engine.cluster.autoscaling import autoscaler_limits, machine_of

    alive = [machine_of(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    return Cluster.of(alive, autoscaler_limits())
