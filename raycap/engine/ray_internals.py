"""Every use of Ray's private names. To move to another Ray, check this file and run its test.

Ray is imported only on a call, because it reads some of its settings on import.
"""

import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from raycap.errors import RaycapError

BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
"""Where HOME holds this file, Ray's API server does not ask which cloud it is in."""
_CALLS_OUT = ("get_cluster_config_to_report", "get_cloud_from_metadata_requests", "report_usage_data")

_KV, _KUBERAY = "ray.experimental.internal_kv:_internal_kv", "ray.autoscaler._private.kuberay"
NAMES = {
    **{verb: f"{_KV}_{verb}" for verb in ("get", "put", "del", "list", "exists")},
    "auto connect": "ray._private.auto_init_hook:enable_auto_connect",
    "other machines": "ray._private.ray_constants:ENABLE_RAY_CLUSTER",
    "api process": "ray._private.ray_constants:PROCESS_TYPE_DASHBOARD",
    "node": "ray._private.node:Node",
    "node's api server": "ray._private.node:Node.start_api_server",
    "node settings": "ray._private.parameter:RayParams",
    "api server": "ray._private.services:start_api_server",
    "start process": "ray._private.services:start_ray_process",
    "memory": "ray._common.utils:get_system_memory",
    "own address": "ray._private.services:get_node_ip_address",
    "write address": "ray._private.utils:write_ray_address",
    "worker": "ray._private.worker:global_worker",
    "cluster config": "ray._private.state:state.get_cluster_config",
    "kuberay types": f"{_KUBERAY}.autoscaling_config:_generate_available_node_types_from_ray_cr_spec",
    "kubernetes": f"{_KUBERAY}.node_provider:KubernetesHttpApiClient",
    "data's poll": "ray.data._internal.execution.streaming_executor_state:WAIT_FOR_TASK_COMPLETION_TIMEOUT_S",
    "replica's port": "ray.serve._private.replica:add_port_to_grpc_server",
    "trainer": "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer",
    "callbacks": "ray.train.v2.api.data_parallel_trainer:DataParallelTrainer._create_default_callbacks",
    "cleaner": "ray.train.v2.api.data_parallel_trainer:PlacementGroupCleanerCallback",
    "start failed": "ray.train.v2._internal.exceptions:WorkerGroupStartupFailedError",
    "start timed out": "ray.train.v2._internal.exceptions:WorkerGroupStartupTimeoutError",
}
ERROR_CAUSES = ("cause", "_base_exc", "controller_failure")
"""The attributes in which Ray's exceptions hold the one that they wrap."""


def find(name: str) -> Any:
    try:
        return pkgutil.resolve_name(NAMES[name])
    except (ImportError, AttributeError) as error:
        raise RaycapError(
            f"This Ray has no {NAMES[name]}, which raycap needs. Install the Ray version in constraints.txt."
        ) from error


def _replace(name: str, value: Any) -> Any:
    """Returns what was there. Setting a name that Ray no longer reads would fail without a sound."""
    before, (module, _, inner) = find(name), NAMES[name].partition(":")
    owner, _, leaf = inner.rpartition(".")
    setattr(pkgutil.resolve_name(f"{module}:{owner}"), leaf, value)
    return before


@contextmanager
def _replaced(name: str, value: Any) -> Iterator[None]:
    before = _replace(name, value)
    try:
        yield
    finally:
        _replace(name, before)


class HeadNotes:
    """The head's key-value store, which every process of a cluster can reach."""

    def __init__(self, space: str | None = None) -> None:
        self.space = space

    def get(self, key: str) -> bytes | None:
        value: bytes | None = find("get")(key, namespace=self.space)
        return value

    def put(self, key: str, value: str | bytes) -> None:
        find("put")(key, value, namespace=self.space)

    def has(self, key: str) -> bool:
        return bool(find("exists")(key, namespace=self.space))

    def keys(self, prefix: str) -> list[str]:
        return [key.decode() for key in find("list")(prefix, namespace=self.space)]

    def delete(self, key: str, as_prefix: bool = False) -> None:
        find("del")(key, del_by_prefix=as_prefix, namespace=self.space)


def never_start_unasked() -> None:
    """Else a call after Ray has ended starts a new one with the defaults, open to the network."""
    _replace("auto connect", False)


def on_this_machine_only() -> Any:
    """A context in which Ray's nodes take the loopback address."""
    return _replaced("other machines", False)


def without_api_server() -> Any:
    """A context in which a new head starts no API server.

    Even with the dashboard and usage reports off, that server asks the metadata addresses of Azure, GCP and
    AWS which cloud this is.
    """
    return _replaced("node's api server", lambda *arguments, **options: None)


@contextmanager
def slower_data_polls() -> Iterator[Callable[[float], None]]:
    """Gives a function that sets the seconds between Ray Data's polls, and never below Ray's own."""
    own = _own_poll_seconds()
    try:
        yield lambda seconds: _replace("data's poll", max(own, seconds))
    finally:
        _replace("data's poll", own)


@cache
def _own_poll_seconds() -> float:
    return float(find("data's poll"))


def keep_replica_on_loopback() -> None:
    """Call it as a Serve replica starts, which then opens a gRPC port that it would bind on every interface.

    raycap's calls do not use that port.
    """
    add = find("replica's port")
    _replace("replica's port", lambda server, address: add(server, "127.0.0.1:0"))


def with_api_server_changed(flag: str, env: Mapping[str, str]) -> Any:
    """A context in which a new head starts its API server with one more flag, and these variables."""
    start, api = find("start process"), find("api process")

    def changed(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == api:
            command, options["env_updates"] = [*command, flag], dict(env)
        return start(command, process_type, **options)

    return _replaced("start process", changed)


def broken_quiet_assumptions() -> list[str]:
    """What no longer holds, of all that keeps a local cluster's API server off the network."""
    import ray

    root = Path(ray.__file__).parent / "dashboard"
    sources = {path.name: path.read_text("utf-8") for path in root.glob("*.py")}
    callers = {
        path.name: text
        for path in root.rglob("*.py")
        if any(name in (text := path.read_text("utf-8")) for name in _CALLS_OUT)
    }
    starter = inspect.getsource(find("api server"))
    relied_on = {
        "nodes can be kept on loopback": find("own address")() == "127.0.0.1",
        "the API server starts through start_ray_process": "start_ray_process(" in starter
        and "PROCESS_TYPE_DASHBOARD" in starter
        and "services.start_api_server(" in inspect.getsource(find("node")),
        "the API server's modules can be chosen": '"--modules-to-load"' in sources.get("dashboard.py", ""),
        "only the usage module calls out": list(callers) == ["usage_stats_head.py"],
        "a file in HOME stops cloud detection": all(
            f"~/{BOOTSTRAP_FILE}" in each for each in callers.values()
        ),
    }
    return [fact for fact, holds in relied_on.items() if not holds]


def start_node(head: bool, **settings: Any) -> Any:
    # Ray sends no report at all about a cluster that it takes for one of `ray.init`.
    node = find("node")(
        find("node settings")(**settings), head=head, shutdown_at_exit=False, ray_init_cluster=head
    )
    if head:
        # By this file a job finds its own cluster, and not another on the machine.
        find("write address")(node.gcs_address, settings["temp_dir"])
    return node


def is_worker() -> bool:
    import ray

    return bool(find("worker").mode == ray.WORKER_MODE)


def started_own_head() -> bool:
    return bool(find("worker").node.head)


def reported_node_groups() -> list[Any]:
    config = find("cluster config")()
    return list(config.node_group_configs) if config else []


def kuberay_node_types(spec: Mapping[str, Any]) -> Any:
    return find("kuberay types")(spec)


def kubernetes_resource(namespace: str, path: str) -> Any:
    return find("kubernetes")(namespace).get(path)


def trainer_without_cleaner() -> Callable[..., Any]:
    """Ray Train's trainer class, less the detached actor that frees a dead run's resources.

    That actor works through the state API. Where that is not served, it delays the end by 12 seconds and
    outlives a killed driver. `free_reservation` does its work.
    """
    callbacks, cleaner = find("callbacks"), find("cleaner")

    def fewer(trainer: Any) -> list[Any]:
        return [each for each in callbacks(trainer) if not isinstance(each, cleaner)]

    return type("Trainer", (find("trainer"),), {callbacks.__name__: fewer})


def workers_did_not_start_in_time(error: BaseException) -> bool:
    return isinstance(getattr(error, "controller_failure", None), find("start timed out"))


def a_worker_died(error: BaseException) -> bool:
    at_start = isinstance(getattr(error, "controller_failure", None), find("start failed"))
    failures = getattr(error, "worker_failures", {}).values()
    return at_start or any(hasattr(each, "health_check_failure") for each in failures)
