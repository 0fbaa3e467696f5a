"""The memory and time that a checkpoint costs two ranks. `ratio` is its size over the most extra memory.

The state is saved under ZeRO 2 and resumed under ZeRO 3, so each rank needs parts of the other's pieces.
"""

import gc
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor, distributed, nn

from raycap.models.devices import Device
from raycap.store.results import Result
from raycap.training.history import History
from raycap.training.objective import Examples, Objective
from raycap.training.settings import Training

RANKS = 2
STEPS = 3


class Regression(Objective):
    def collate(self, inputs: np.ndarray, targets: Sequence[Any]) -> dict[str, Any]:
        return {"inputs": torch.tensor(inputs)}

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = inputs
        for layer in self.model:
            hidden = hidden + layer(hidden).tanh()
        return hidden.square().mean(1).sum()


def _bytes_of(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Costs:
    """By phase, the most that the resident memory rose above its level at the start, and the time."""

    def __init__(self) -> None:
        self.memory: dict[str, int] = {}
        self.seconds: dict[str, float] = {}

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        Path("/proc/self/clear_refs").write_text("5")  # Starts the kernel's record of the peak anew.
        before, began = _bytes_of("VmRSS"), time.perf_counter()
        yield
        self.memory[name] = max(self.memory.get(name, 0), _bytes_of("VmHWM") - before)
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - began

    def watching(self, owner: type, method: str, name: str) -> Any:
        return mock.patch.object(owner, method, self._watched(getattr(owner, method), name))

    def _watched(self, plain: Callable[..., Any], name: str) -> Callable[..., Any]:
        def watched(*arguments: Any) -> Any:
            with self.of(name):
                return plain(*arguments)

        return watched


def _rank(folder: Path, rank: int, width: int, layers: int) -> dict[str, Any]:
    from raycap.training.checkpoints import Checkpoints
    from raycap.training.loop import Loop

    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/group", rank=rank, world_size=RANKS)
    inputs = np.random.default_rng(0).normal(size=(RANKS * (STEPS + 1), width)).astype(np.float32)
    examples = Examples([0] * len(inputs), lambda rows: inputs[list(rows)])
    result, costs, found = Result(folder / "result"), Costs(), dict[str, Any]()

    def loop_at(stage: int) -> Loop:
        torch.manual_seed(stage)  # Other weights each time, so that only the checkpoint makes them agree.
        model = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        settings = Training.model_validate({"epochs": 1, "batch_size": RANKS, "zero_stage": stage})
        return Loop(Regression(model), examples, examples, settings, Device.choose(False), result)

    def save_once(loop: Loop, history: History) -> None:
        if len(history.losses) == 1:
            with costs.of("save"):
                began = time.perf_counter()
                loop.save(keep=False)
                found["stall"] = time.perf_counter() - began
                loop.checkpoints.wait()
            distributed.barrier()
            found["size"] = sum(each.size for name, each in result.files().items() if "checkpoint" in name)
        if len(history.losses) == STEPS:
            raise InterruptedError

    with suppress(InterruptedError):
        (loop := loop_at(2)).run(partial(save_once, loop))
    unbroken = loop.history.losses
    loop.sharded.engine.destroy()
    del loop
    gc.collect()
    with costs.watching(Checkpoints, "_restore", "resume"), costs.watching(Checkpoints, "finish", "weights"):
        resumed = loop_at(3).run().losses[:STEPS]
    distributed.barrier()
    return found | vars(costs) | {"difference": float(np.abs(np.divide(resumed, unbroken) - 1).max())}


def measure(width: int = 4096, layers: int = 11) -> dict[str, Any]:
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "DS_ACCELERATOR": "cpu", "WORLD_SIZE": str(RANKS)}
    with TemporaryDirectory() as folder:
        workers = [
            subprocess.Popen(
                [sys.executable, "-m", "benchmarks.training.checkpoint", folder, str(width), str(layers)],
                env=env | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=subprocess.DEVNULL,
            )
            for rank in range(RANKS)
        ]
        try:
            if any(worker.wait() for worker in workers):
                raise RuntimeError("A rank failed.")
        finally:
            for worker in workers:
                worker.kill()
        ranks = [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(RANKS)]
    memory, seconds = (
        {name: max(each[key][name] for each in ranks) for name in ranks[0][key]}
        for key in ("memory", "seconds")
    )
    return {
        "ratio": round(ranks[0]["size"] / max(memory.values()), 2),
        "ranks": RANKS,
        "checkpoint_gb": round(ranks[0]["size"] / 1e9, 2),
        "extra_peak_mb": {name: round(each / 1e6) for name, each in memory.items()},
        "seconds": {name: round(each, 2) for name, each in seconds.items()},
        "seconds_that_training_waits": round(max(each["stall"] for each in ranks), 2),
        "relative_difference_of_resumed_losses": max(each["difference"] for each in ranks),
    }


if __name__ == "__main__":
    root, own = Path(sys.argv[1]), int(os.environ["RANK"])
    (root / f"{own}.json").write_text(json.dumps(_rank(root, own, *map(int, sys.argv[2:]))))
