"""`raycap serve` with 32 clients that each send one image at a time, against a loaded run on the same files.

The clients run on the server's own cores. A last round kills the replica, and is not timed.
"""

import json
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import urllib3

import raycap
from benchmarks.common.inputs import SOURCE
from benchmarks.common.machine import CORES
from benchmarks.common.taggers import BACKBONE
from benchmarks.common.timing import TURNS, compared, medians, take_turns
from benchmarks.tagging.races import Contest

CLIENTS = 32
IMAGES = 512

Row = tuple[str, list[str]]


def measure(repeats: int = TURNS) -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        contest = Contest(Path(folder), 1, IMAGES)
        return load_test(contest.run, sorted(contest.files.iterdir()), repeats) | {
            "inputs": SOURCE,
            "model": f"{BACKBONE}, random weights",
        }


def load_test(run: Path, files: Sequence[Path], repeats: int) -> dict[str, Any]:
    model, for_a_core = raycap.load(run, device="cpu", threads=CORES), dict[str, list[float]]()
    expected = [(each.id, list(map(str, each.concepts))) for each in model.predict(files)]
    with _server(run) as (url, server), ThreadPoolExecutor(CLIENTS) as clients:
        connections = urllib3.PoolManager(maxsize=CLIENTS, retries=False)

        def ask(file: Path) -> Row:
            answer = connections.request("POST", url, fields={"images": (file.name, file.read_bytes())})
            (prediction,) = json.loads(answer.data)["predictions"]
            return prediction["id"], [each["cui"] for each in prediction["concepts"]]

        def served() -> float:
            began, used = time.perf_counter(), _cpu_seconds(server)
            if list(clients.map(ask, files)) != expected:
                raise AssertionError("The server gave other rows than the loaded run.")
            for_a_core.setdefault("raycap", []).append(len(files) / (_cpu_seconds(server) - used))
            return len(files) / (time.perf_counter() - began)

        def batched() -> float:
            began, used = time.perf_counter(), time.process_time()
            model.predict(files)
            for_a_core.setdefault("peer", []).append(len(files) / (time.process_time() - used))
            return len(files) / (time.perf_counter() - began)

        list(clients.map(ask, files[:CLIENTS]))
        rates = take_turns({"raycap": served, "peer": batched}, repeats, "images_per_second")
        answers = clients.map(ask, files)
        first = next(answers)
        (replica,) = (each for each in server.children(recursive=True) if _is_replica(each))
        replica.kill()
        right = sum(map(tuple.__eq__, [first, *answers], expected))
    return compared(rates["raycap"], rates["peer"]) | {
        "images_per_second": medians(rates),
        "repeats": rates,
        "by_cpu_seconds": compared(for_a_core["raycap"], for_a_core["peer"])
        | {"images_per_second": {side: round(rate, 1) for side, rate in medians(for_a_core).items()}},
        "clients": CLIENTS,
        "right_answers_with_the_replica_killed": f"{right} of {len(files)}",
    }


@contextmanager
def _server(run: Path) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "raycap", "serve", str(run), "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            for line in process.stderr or ():
                if url := re.search(r"http://\S+/predict", said := said + line):
                    yield url[0], psutil.Process(process.pid)
                    return
            raise RuntimeError(f"The server did not start: {said}")
        finally:
            process.terminate()


def _cpu_seconds(server: psutil.Process) -> float:
    """Of the server and all of Ray."""
    total = 0.0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


def _is_replica(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "ServeReplica" in " ".join(process.cmdline())
    return False
