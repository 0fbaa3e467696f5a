"""One fault case: a run folder on S3, the `raycap` command on it, and what it leaves."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import psutil
import yaml

from raycap.store.folder import Folder
from raycap.store.results import RECORD
from raycap.store.shards import Shard

_DEADLINE_SECONDS = 600
SHARD = r"/\d{6}\.(parquet|safetensors)$"

# Ray Data's own detached actors take no CPU, and serve every job of a cluster.
_UNTIL_IDLE = """
import re, sys, time, ray
from ray._private import state

ray.init(address=sys.argv[1])
for _ in range(120):
    left = [each["ActorClassName"] for each in state.actors().values() if each["State"] != "DEAD"]
    left = [name for name in left if not re.search("Stats|Autoscaling|LocationTracker", name)]
    left += [each for each in ray.util.placement_group_table().values() if each["state"] != "REMOVED"]
    if (busy := ray.cluster_resources()["CPU"] - ray.available_resources().get("CPU", 0)) or left:
        time.sleep(0.5)
    else:
        sys.exit()
sys.exit(f"{busy} CPUs are in use, and these remain: {left}")
"""


def until(condition, what):
    deadline = time.monotonic() + _DEADLINE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)
    return value


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def results_of(run, step):
    record = json.loads((run / "run.json").read_text())["steps"][step]
    return [name for name in (record.get("fit"), *record.get("rows", {}).values()) if name]


def rows_in(run):
    """Every row of every stored shard, in order."""
    found = {}
    for path in sorted(run.glob("steps/*-rows-*/*")):
        if re.search(SHARD, str(path)):
            ids, values = Shard(Folder(path.parent), int(path.stem), path.suffix == ".parquet").read()
            listed = values.tolist() if isinstance(values, np.ndarray) else values
            found[f"{path.parent.name}/{path.name}"] = list(zip(ids, listed, strict=True))
    return found


class Command:
    def __init__(self, arguments, env, folder):
        self.out, self.log = folder / f"{time.time_ns()}.out", folder / f"{time.time_ns()}.log"
        with self.out.open("w") as out, self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "raycap", *arguments, "--json"],
                env=env,
                cwd=folder,
                stdout=out,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self.process.pid

    @property
    def said(self):
        return self.log.read_text()

    def until(self, condition, what):
        until(lambda: condition() or self.process.poll() is not None, what)
        assert condition(), f"the command ended before {what}:\n{self.said}"

    def end(self, status=0):
        assert self.process.wait(_DEADLINE_SECONDS) == status, self.said
        return json.loads(self.out.read_text()) if status >= 0 else None

    def kill(self):
        self.process.kill()
        self.process.wait()


@dataclass
class Case:
    lab: Any
    folder: Path
    out: str
    rng: Random
    notes: list[str]
    """What the case did and measured, for the summary."""
    commands: list[Command] = field(default_factory=list)

    def begin(self, job, reference, upstream):
        """Starts from the unbroken run's results of the `upstream` steps."""
        self.reference = reference
        (self.folder / "job.yaml").write_text(yaml.safe_dump(job | {"data": self.lab.data}, sort_keys=False))
        for name in (name for step in upstream for name in results_of(reference, step)):
            self.lab.fs.put(str(reference / "steps" / name), f"{self.out}/steps/{name}", recursive=True)
            # As in a commit, the record is the newest file.
            self.lab.fs.put(str(reference / "steps" / name / RECORD), f"{self.out}/steps/{name}/{RECORD}")

    def start(self, *assignments, verb="run", embedded=False, env=None):
        arguments = [verb, "job.yaml", "--out", self.out, *(f"--set={each}" for each in assignments)]
        arguments += ["--address", "local" if embedded else self.lab.cluster.address]
        own = self.lab.env if embedded else self.lab.cluster.env
        self.commands.append(Command(arguments, os.environ | own | (env or {}), self.folder))
        return self.commands[-1]

    @contextmanager
    def holding(self, pattern, skip, start, arrives=1.0):
        """Starts a command, and yields it and the trap while one of its requests is held."""
        with self.lab.tap.holding(pattern, skip, arrives) as trap:
            command = start()
            command.until(trap.sprung.is_set, f"request {skip + 1} like {pattern}")
            yield command, trap

    def writes(self, pattern, stored=False):
        return self.lab.tap.writes(f"{self.out.removeprefix('s3:/')}/.*{pattern}", stored)

    def on_nodes(self, head=False):
        """The worker nodes' processes, each with its node's index."""
        workers = [*enumerate(self.lab.cluster.workers), *[(None, self.lab.cluster.head)] * head]
        alive = [(index, psutil.Process(node.pid)) for index, node in workers if node.process.poll() is None]
        return [(index, each) for index, node in alive for each in node.children(recursive=True)]

    def titled(self, title, head=False):
        found = []
        for index, process in self.on_nodes(head):
            with suppress(psutil.Error):
                found += [(index, process)] * (title in "".join(process.cmdline()[:1]))
        return found

    def sender(self, trap, number=0):
        """The node and the process whose request is held."""
        for index, process in self.on_nodes():
            with suppress(psutil.Error):
                if any(each.laddr.port == trap.ports[number] for each in process.net_connections("tcp")):
                    return index, process
        raise AssertionError(f"no worker sent {trap.request}")

    def fetch(self):
        run = self.folder / f"run-{time.time_ns()}"
        self.lab.fs.invalidate_cache()
        self.lab.fs.get(self.out, str(run), recursive=True)
        return run

    def assert_as_unbroken(self, *files):
        run = self.fetch()
        assert rows_in(run) == rows_in(self.reference)
        for name in ("concepts/submission.csv", "metrics.json", *files):
            assert (run / name).read_bytes() == (self.reference / name).read_bytes(), name

    def assert_idle(self):
        """No actor and no reserved resource remains on the cluster."""
        cluster = self.lab.cluster
        arguments = [sys.executable, "-c", _UNTIL_IDLE, cluster.address]
        done = subprocess.run(arguments, env=os.environ | cluster.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-2000:]

    def interrupt(self, command, number):
        """Signals as a terminal or `raycap stop` does. Returns the processes that the command had."""
        family = psutil.Process(command.pid).children(recursive=True)
        (os.killpg if number.name == "SIGINT" else os.kill)(command.pid, number)
        return family

    def assert_gone(self, family):
        left = [each for each in psutil.wait_procs(family, timeout=20)[1] if is_running(each)]
        names = [" ".join(each.cmdline())[:80] for each in left]
        for each in left:
            each.kill()
        assert names == []
