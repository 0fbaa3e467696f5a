"""Joins Ray Train's workers into a torch process group."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import ray
from ray.train.backend import Backend, BackendConfig
from ray.train.collective import broadcast_from_rank_zero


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
        place = None
        if rank == 0:
            place = f"file://{folder}/group" if context.get_local_world_size() == world else _free_port()
        place = broadcast_from_rank_zero(place)
        torch.distributed.init_process_group("nccl" if gpu else "gloo", place, rank=rank, world_size=world)
        yield rank
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


def _free_port() -> str:
    host = ray.util.get_node_ip_address()
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        port = probe.getsockname()[1]
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
