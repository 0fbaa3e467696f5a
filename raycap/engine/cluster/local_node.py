"""The process of one node of a local cluster. It lives until its standard input closes."""

import ctypes
import inspect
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
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

from raycap.errors import RaycapError

_BOOTSTRAP = "ray_bootstrap_config.yaml"
_CALLS_OUT = ("get_cluster_config_to_report", "get_cloud_from_metadata_requests", "report_usage_data")
_PR_SET_CHILD_SUBREAPER = 36
_OBJECT_STORE_SHARE = 0.05


def require_known_ray() -> None:
    """Refuses a Ray in which `_only_jobs` might no longer keep the API server off the network."""
    import ray
    from ray._private import node, services

    root = Path(ray.__file__).parent / "dashboard"
    sources = {path.name: path.read_text("utf-8") for path in root.glob("*.py")}
    callers = {
        path.name: text
        for path in root.rglob("*.py")
        if any(name in (text := path.read_text("utf-8")) for name in _CALLS_OUT)
    }
    starter = inspect.getsource(services.start_api_server) if hasattr(services, "start_api_server") else ""
    relied_on = {
        "nodes can be kept on loopback": services.get_node_ip_address() == "127.0.0.1",
        "the API server starts through start_ray_process": "start_ray_process(" in starter
        and "PROCESS_TYPE_DASHBOARD" in starter
        and "services.start_api_server(" in inspect.getsource(node.Node),
        "the API server's modules can be chosen": '"--modules-to-load"' in sources.get("dashboard.py", ""),
        "only the usage module calls out": list(callers) == ["usage_stats_head.py"],
        "a file in HOME stops cloud detection": all(f"~/{_BOOTSTRAP}" in text for text in callers.values()),
    }
    if changed := [fact for fact, holds in relied_on.items() if not holds]:
        raise RaycapError(
            f"A local cluster might reach the network under Ray {ray.__version__}, so it does not start. "
            f"It no longer holds that {'; '.join(changed)}. Install the Ray version in constraints.txt."
        )


@contextmanager
def _only_jobs(home: Path) -> Iterator[None]:
    """With usage reports off, Ray's usage module still asks cloud metadata addresses where it is, and
    reports that reports are off. So the API server loads only what jobs need. As a second guard, its
    HOME holds the file that stops the questions."""
    from ray._private import ray_constants, services

    home.mkdir()
    (home / _BOOTSTRAP).write_text("{}\n")
    start = services.start_ray_process

    def start_quietly(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == ray_constants.PROCESS_TYPE_DASHBOARD:
            command = [*command, "--modules-to-load=JobHead,NodeHead"]
            options["env_updates"] = {
                "HOME": str(home),
                "PYTHONUSERBASE": site.getuserbase(),
                "DASHBOARD_METRIC_PORT": "0",
            }
        return start(command, process_type, **options)

    with mock.patch.object(services, "start_ray_process", start_quietly):
        yield


def _start(folder: str, cpus: int, gpus: int, head: str, port: int | None) -> tuple[Any, dict[str, str]]:
    from ray._private import node, parameter, utils

    require_known_ray()
    settings = parameter.RayParams(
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
        started = node.Node(settings, shutdown_at_exit=False)
        return started, {"node_id": started.node_id}
    with _only_jobs(Path(folder, "home")):
        # Ray sends no report at all about a cluster that it takes for one of `ray.init`.
        started = node.Node(settings, head=True, shutdown_at_exit=False, ray_init_cluster=True)
    # By this file a job finds its own cluster, and not another on the machine.
    utils.write_ray_address(started.gcs_address, folder)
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
