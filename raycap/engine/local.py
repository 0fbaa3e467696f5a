"""Does work in the calling process, where Ray would take longer to start than it could save."""

import gc
import math
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from raycap.engine.failures import Cancelled, explain
from raycap.environment import variables
from raycap.errors import RaycapError

REPAYS_SECONDS = 60
"""Ray and its workers take 10 to 20 seconds to start. Work with more than this left gains from them."""
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")


def cores() -> int:
    """Those that this process may use, under a scheduler's affinity and a container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, math.ceil(int(quota) / int(period)))
    return count


def may_have_gpus() -> bool:
    return any(map(os.path.exists, _GPU_DRIVERS))


@contextmanager
def as_a_worker(what: str) -> Iterator[None]:
    """Failures read as a worker's do, and torch's threads and random state stay the caller's."""
    torch = sys.modules.get("torch")
    before = torch and (torch.get_num_threads(), torch.get_rng_state())
    try:
        yield
    except (RaycapError, Cancelled):
        raise
    except Exception as error:
        traceback.print_exc()
        raise explain(error, what) from error
    finally:
        if torch and before:
            torch.set_num_threads(before[0])
            torch.set_rng_state(before[1])


def use_threads(count: int) -> None:
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


def repays_ray(seconds: float, done: int, total: int) -> bool:
    """Whether what is left would, if the `done` took these `seconds`."""
    return seconds / done * (total - done) > REPAYS_SECONDS


def can_train_here() -> bool:
    """Not if the caller has a process group of its own."""
    distributed = sys.modules.get("torch.distributed")
    return not (distributed and distributed.is_initialized())


def train_here(
    work: Callable[[Callable[[Any], None]], None], watch: Callable[[Any], None], gpu: bool
) -> None:
    """`train_on_workers` for one worker. Its process group opens no port beyond loopback.

    With `gpu`, this is a trial's process, to which Ray shows one GPU.
    """
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    alone = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0", "DS_ACCELERATOR": "cuda" if gpu else "cpu"}
    with variables(alone | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}):
        from torch import distributed

        with as_a_worker("Training"), _on_a_clean_gpu() if gpu else nullcontext():
            backend = "nccl" if gpu else "gloo"
            distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
            try:
                work(watch)
            finally:
                distributed.destroy_process_group()


@contextmanager
def _on_a_clean_gpu() -> Iterator[None]:
    import torch

    gc.collect()
    torch.cuda.empty_cache()
    try:
        yield
    finally:
        gc.collect()
        try:
            torch.cuda.empty_cache()
            torch.rand(1, device="cuda").item()
        except torch.OutOfMemoryError:
            pass
        except RuntimeError:
            # After some errors a process cannot use its GPU again. Tune runs the trial in a new one.
            traceback.print_exc()
            os._exit(1)
