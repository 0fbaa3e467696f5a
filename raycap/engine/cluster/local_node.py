"""The process of one node of a local cluster. It lives until its standard input closes."""

import ctypes
import ipaddress
import json
import os
import select
import shutil
import signal
import site
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from raycap.engine import ray_internals
from raycap.errors import RaycapError

_PR_SET_CHILD_SUBREAPER = 36
_OBJECT_STORE_SHARE = 0.05


def require_known_ray() -> None:
    """Refuses a Ray in which `_only_jobs` might no longer keep the API server off the network."""
    import ray

    if changed := ray_internals.broken_quiet_assumptions():
        raise RaycapError(
            f"A local cluster might reach the network under Ray {ray.__version__}, so it does not start. "
            f"It no longer holds that {'; '.join(changed)}. Install the Ray version in constraints.txt."
        )


@contextmanager
def _only_jobs(home: Path) -> Iterator[None]:
    """With usage reports off, Ray's usage module still asks cloud metadata addresses where it is, and
    reports that reports are off. So the API server loads only what jobs need. As a second guard, its
    HOME holds the file that stops the questions."""
    home.mkdir()
    (home / ray_internals.BOOTSTRAP_FILE).write_text("{}\n")
    env = {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), "DASHBOARD_METRIC_PORT": "0"}
    with ray_internals.with_api_server_changed("--modules-to-load=JobHead,NodeHead", env):
        yield


def _start(folder: str, cpus: int, gpus: int, head: str, port: int | None) -> tuple[Any, dict[str, str]]:
    require_known_ray()
    start = partial(
        ray_internals.start_node,
        num_cpus=cpus,
        num_gpus=gpus,
        node_ip_address="127.0.0.1",
        temp_dir=folder,
        gcs_address=head or None,
        # Else nodes that start together take the same sockets, and unpack a job over each other's copy.
        runtime_env_dir_name=f"runtime-{os.getpid()}",
        raylet_socket_name=f"{folder}/raylet-{os.getpid()}",
        plasma_store_socket_name=f"{folder}/plasma-{os.getpid()}",
        object_store_memory=min(int(psutil.virtual_memory().available * _OBJECT_STORE_SHARE), 2**32),
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        dashboard_agent_listen_port=0,
        include_log_monitor=not head,
        no_monitor=True,
        include_dashboard=True,
        dashboard_host="127.0.0.1",
        dashboard_port=port or _free_port(),
    )
    if head:
        started = start(head=False)
        return started, {"node_id": started.node_id}
    with _only_jobs(Path(folder, "home")):
        started = start(head=True)
    url = f"http://{started.webui_url.rpartition('://')[2]}"
    return started, {"node_id": started.node_id, "address": started.gcs_address, "url": url}


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def _require_loopback() -> None:
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            for each in process.net_connections("tcp"):
                host = ipaddress.ip_address(each.laddr.ip)
                if not (getattr(host, "ipv4_mapped", None) or host).is_loopback:
                    raise RaycapError(
                        f"Ray's {process.name()} uses {host}, so the local cluster has stopped."
                    )


def kill_descendants(root: psutil.Process) -> None:
    """Again and again, because a process may start another just before it dies."""
    while alive := [each for each in root.children(recursive=True) if _runs(each)]:
        for process in alive:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _runs(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _reap(options: int = os.WNOHANG) -> None:
    with suppress(ChildProcessError):
        while os.waitpid(-1, options)[0]:
            pass


def main() -> None:
    """Answers with one line of JSON: where the node is, or why it did not start."""
    options = json.loads(sys.argv[1])
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    if sys.platform == "linux":
        # Orphans become this process's children, so that none is missed at the end.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        try:
            _node, facts = _start(**options)
            _require_loopback()
        except Exception as error:
            facts = {"error": str(error) or repr(error)}
        print(json.dumps(facts), file=answer, flush=True)
        while "error" not in facts and not select.select([sys.stdin], [], [], 1)[0]:
            _reap()
    finally:
        kill_descendants(psutil.Process())
        _reap(options=0)
        if not options["head"]:
            shutil.rmtree(options["folder"], ignore_errors=True)
        # Ray's client threads would wait for the servers that have just gone.
        os._exit(0)


if __name__ == "__main__":
    main()
