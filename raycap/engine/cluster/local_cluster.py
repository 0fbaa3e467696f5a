"""A head with the Jobs API and worker nodes, all on this machine's loopback, to try cluster work on."""

import json
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from raycap.engine.cluster.local_node import kill_descendants
from raycap.engine.cluster.runtime import ON_LOOPBACK
from raycap.errors import RaycapError

# These would lead a node to another cluster, token or server.
_NOT_INHERITED = ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "RAY_AUTH_TOKEN_PATH", "RAY_REDIS_ADDRESS")
_STOP_SECONDS = 10


@dataclass
class LocalNode:
    process: "subprocess.Popen[str]"
    node_id: str = ""

    @property
    def pid(self) -> int:
        """Every process of the node descends from this one."""
        return self.process.pid

    def kill(self) -> None:
        """SIGKILL to all its processes, as when a machine vanishes."""
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                kill_descendants(psutil.Process(self.pid))
        self.stop()

    def stop(self) -> None:
        try:
            self.process.communicate(timeout=_STOP_SECONDS)
        except subprocess.TimeoutExpired:
            kill_descendants(psutil.Process(self.pid))
            self.process.kill()
            self.process.wait()


@dataclass
class LocalCluster:
    folder: Path
    """Ray's logs and sockets. It goes with the cluster."""
    env: dict[str, str] = field(repr=False)
    """What a driver or `raycap submit` needs beside the usual variables: the token, for one."""
    cpus: int
    address: str = ""
    """HOST:PORT, for `raycap run --address`."""
    url: str = ""
    """The Jobs API, for `raycap submit --address`."""
    head: LocalNode | None = None
    workers: list[LocalNode] = field(default_factory=list)
    """A killed worker keeps its place."""

    def add_worker(self, cpus: int | None = None, gpus: int = 0) -> LocalNode:
        self.workers.append(self._spawn(self.cpus if cpus is None else cpus, gpus))
        self._ready(self.workers[-1])
        return self.workers[-1]

    def kill_worker(self, index: int) -> None:
        self.workers[index].kill()

    def _spawn(self, cpus: int, gpus: int = 0, port: int | None = None) -> LocalNode:
        options = {"folder": str(self.folder), "cpus": cpus, "gpus": gpus, "head": self.address, "port": port}
        inherited = {name: value for name, value in os.environ.items() if name not in _NOT_INHERITED}
        # A submitted job runs `python`, which must be this one.
        inherited["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        with (self.folder / "nodes.log").open("a") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "raycap.engine.cluster.local_node", json.dumps(options)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=inherited | self.env,
                text=True,
                start_new_session=True,
            )
        return LocalNode(process)

    def _ready(self, node: LocalNode) -> dict[str, Any]:
        assert node.process.stdout is not None
        if not (line := node.process.stdout.readline()):
            log = self.folder / "nodes.log"
            line = json.dumps({"error": log.read_text()[-2000:] if log.exists() else "its process ended."})
        facts: dict[str, Any] = json.loads(line)
        if "error" in facts:
            raise RaycapError(f"A node of the local cluster did not start: {facts['error']}")
        node.node_id = facts["node_id"]
        return facts


@contextmanager
def local_cluster(
    workers: int = 2,
    cpus: int = 1,
    head_cpus: int = 0,
    env: Mapping[str, str] | None = None,
    port: int | None = None,
) -> Iterator[LocalCluster]:
    """`cpus` is each worker node's, `env` is set on every node, and `port` is the Jobs API's.

    The nodes end with the block, or with this process, however that ends.
    """
    own = ON_LOOPBACK | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    # A socket's path has about 100 characters at most, and TMPDIR may be long.
    root = os.environ.get("RAY_TMPDIR", "/tmp")
    with TemporaryDirectory(prefix="raycap-", dir=root, ignore_cleanup_errors=True) as folder:
        cluster = LocalCluster(Path(folder), {**(env or {}), **own}, cpus)
        try:
            cluster.head = cluster._spawn(head_cpus, port=port)
            facts = cluster._ready(cluster.head)
            cluster.address, cluster.url = facts["address"], facts["url"]
            for _ in range(workers):
                cluster.workers.append(cluster._spawn(cpus))
            for worker in cluster.workers:
                cluster._ready(worker)
            yield cluster
        finally:
            for node in filter(None, (*cluster.workers, cluster.head)):
                node.stop()
