"""Joins Ray Train's workers into a torch process group."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from tempfile import TemporaryDirectory
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import barrier, broadcast_from_rank_zero

# NCCL's own is 10 minutes. Workers reach their first collective apart, after each has loaded the model.
_TIMEOUT = timedelta(minutes=30)


class _SharedGpus(Backend):
    # NCCL can copy straight between a node's GPUs only if each worker sees them all.
    share_cuda_visible_devices = True


@dataclass
class OwnGroup(BackendConfig):
    """Leaves the process group to `process_group`.

    Ray's torch backend always meets over a port that is open on every interface, with no token.
    """

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedGpus


@contextmanager
def process_group(gpu: bool) -> Iterator[int]:
    """Yields this worker's rank. Workers on one machine meet through a file."""
    import torch

    context = ray.train.get_context()
    rank, world, device = context.get_world_rank(), context.get_world_size(), context.get_local_rank()
    if gpu:
        from ray.train.torch import get_device

        device = get_device().index
        torch.cuda.set_device(device)
    # DeepSpeed takes LOCAL_RANK for the GPU's index, and would use any GPU that it sees if not told.
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(world), "LOCAL_RANK": str(device)}
    os.environ["DS_ACCELERATOR"] = "cuda" if gpu else "cpu"
    with TemporaryDirectory() as folder:
        if context.get_local_world_size() == world:
            meeting = {"init_method": broadcast_from_rank_zero(f"file://{folder}/group")}
        else:
            meeting = {"store": _tcp_store(rank, world)}
        torch.distributed.init_process_group(
            "nccl" if gpu else "gloo", rank=rank, world_size=world, timeout=_TIMEOUT, **meeting
        )
        yield rank
        # Ray's barrier has no timeout, and the first worker may take long to store the weights.
        barrier()
        torch.distributed.destroy_process_group()


def _tcp_store(rank: int, world: int) -> Any:
    """The first worker listens only at its node's address, where torch would take every interface."""
    from torch.distributed import TCPStore

    if rank > 0:
        host, port = broadcast_from_rank_zero(None)
        return TCPStore(host, port, world, timeout=_TIMEOUT)
    host = ray.util.get_node_ip_address()
    listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    host, port = broadcast_from_rank_zero((host, listener.getsockname()[1]))
    return TCPStore(host, port, world, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach())
