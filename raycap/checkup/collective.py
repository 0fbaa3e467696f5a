"""An all-reduce among workers that are started and joined as training's are."""

import socket
from collections.abc import Sequence
from functools import partial
from tempfile import TemporaryDirectory

from raycap.checkup.findings import Finding
from raycap.engine.resources import Cluster, Machine, Placement, Resources

_FLOATS = 2**24


def spanning(machines: Sequence[Machine], gpu: bool) -> Placement:
    """A worker on every GPU. On CPUs, one for each node, or two on a single node."""
    if gpu:
        return Cluster(tuple(machines)).place("training", Resources(), "cuda")
    sizes = [machine.cpus for machine in machines if machine.cpus] or [1]
    return (
        Placement(len(sizes), min(sizes) // 1 or 1, 0)
        if len(sizes) > 1
        else Placement(2, min(sizes[0] / 2, 1), 0)
    )


def check_collective(placement: Placement, seconds: float) -> Finding:
    from raycap.engine.cluster.remote_calls import on_a_worker_group

    with TemporaryDirectory() as scratch:
        answers = on_a_worker_group(partial(_all_reduce, bool(placement.gpus)), placement, scratch, seconds)
    hosts, sums, times = zip(*answers, strict=True)
    workers, backend = len(answers), "NCCL" if placement.gpus else "Gloo"
    rate, expected = 4 * _FLOATS / max(times), workers * (workers + 1) / 2
    figures = {"backend": backend, "workers": workers, "hosts": len(set(hosts)), "bytes_per_second": rate}
    if set(sums) != {(expected, expected)}:
        return Finding("failed", f"{backend} gave a wrong sum", figures)
    if workers == 1:
        return Finding(
            "ok", f"{backend} starts. With one worker, nothing travels.", figures | {"bytes_per_second": None}
        )
    where = f"{workers} workers on {len(set(hosts))} host{'s' * (len(set(hosts)) > 1)}"
    return Finding("ok", f"{backend} all-reduce among {where}, {rate / 2**30:.1f} GB/s", figures)


def _all_reduce(gpu: bool) -> tuple[str, tuple[float, float], float]:
    """The host, the least and the greatest of the sums, and the seconds that one all-reduce takes."""
    import torch

    from raycap.checkup.comparison import seconds_of

    values = torch.full((_FLOATS,), torch.distributed.get_rank() + 1.0, device="cuda" if gpu else "cpu")
    torch.distributed.all_reduce(values)
    sums = float(values.min()), float(values.max())
    return socket.gethostname(), sums, seconds_of(lambda: torch.distributed.all_reduce(values))
