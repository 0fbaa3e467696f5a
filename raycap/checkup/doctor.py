"""Runs every check on every node.

It checks only the nodes that are up, and not those that an autoscaler could start.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, get_args

from raycap.checkup import versions
from raycap.checkup.collective import check_collective, spanning
from raycap.checkup.findings import Finding, attempted, failure
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.resources import DeviceName
from raycap.errors import InputError, RaycapError, suggest
from raycap.files import Place
from raycap.progress import Progress
from raycap.store.probe import probing

if TYPE_CHECKING:
    from raycap.engine.cluster.remote_calls import RayNode

_Found = Iterator[tuple[str, str, Finding]]
"""Each check's name, its node, and what it found."""

_EVERYWHERE = "all"


def doctor(
    *,
    address: str | None = None,
    store: Place | None = None,
    device: DeviceName = "auto",
    timeout: float = 300,
    progress: bool = True,
) -> dict[str, Any]:
    """Check this machine, or the cluster at `address`, and return what `raycap doctor --json` prints.

    `store` is a place that every node must be able to use. `timeout` is in seconds, for each stage.
    """
    if device not in get_args(DeviceName):
        raise InputError(f"There is no device '{device}'. {suggest(device, get_args(DeviceName))}")
    if not timeout > 0:
        raise InputError(f"The timeout must be above 0 seconds, not {timeout}.")
    shown = Progress(progress)
    with TemporaryDirectory() as scratch, Runtime(address, Path(scratch, "ray.log")) as runtime:
        try:
            cluster = str(runtime.cluster)
        except InputError:
            raise
        except (RaycapError, ImportError) as error:
            cluster, found = None, [("Ray", _EVERYWHERE, failure(error)), *_without_ray(device)]
        else:
            found = list(_on_ray(store, device, timeout, shown))
    checks = [{"check": check, "node": node, **asdict(finding)} for check, node, finding in found]
    return {
        "healthy": all(each["status"] != "failed" for each in checks),
        "cluster": cluster,
        "checks": checks,
    }


def _on_ray(store: Place | None, device: DeviceName, timeout: float, shown: Progress) -> _Found:
    from raycap.engine.cluster.remote_calls import alive_nodes, on_nodes

    nodes, own, required = alive_nodes(), versions.installed(), versions.requirements()
    shown.say("Checking versions and storage")
    for node, answer in on_nodes(versions.installed, nodes, timeout).items():
        found = failure(answer) if isinstance(answer, Exception) else versions.judged(answer, own, required)
        yield "versions", node.name, found
    working = [node for node in nodes if node.machine.cpus]
    yield from _storage(store, working, timeout)

    shown.say("Checking GPUs and fast paths")
    gpu = device != "cpu" and any(node.machine.gpus for node in working)
    if device == "cuda" and not gpu:
        yield "GPU", _EVERYWHERE, Finding("failed", "Ray counts no GPU on any node that is up.")
    is_sound = True
    for node, results in on_nodes(partial(_examine, gpu), working, timeout, with_gpus=gpu).items():
        for check, found in (
            {"fast paths": failure(results)} if isinstance(results, Exception) else results
        ).items():
            is_sound &= not (check.startswith("GPU") and found.status == "failed")
            yield check, node.name, found

    shown.say("Checking a collective")
    machines = [node.machine for node in working]
    if not machines or not is_sound:
        found = Finding("skipped", "a GPU has failed" if machines else "no node that can run steps is up")
    else:
        found = attempted(lambda: check_collective(spanning(machines, gpu), timeout))
    yield "collective", _EVERYWHERE, found


def _storage(store: Place | None, nodes: list["RayNode"], timeout: float) -> _Found:
    from raycap.engine.cluster.remote_calls import on_nodes

    if store is None and len({node.host for node in nodes}) > 1:
        yield "storage", _EVERYWHERE, Finding("skipped", "name the place that the nodes share with --store")
        return
    with ExitStack() as stack:
        place = store or stack.enter_context(TemporaryDirectory())
        try:
            use: Callable[[], float] = stack.enter_context(probing(place))
        except Exception as error:  # Each file system has errors of its own.
            yield "storage", "driver", failure(error)
            return
        for node, answer in on_nodes(use, nodes, timeout).items():
            if isinstance(answer, Exception):
                yield "storage", node.name, failure(answer)
            else:
                detail = (
                    f"lists, reads and writes {store or 'a temporary folder'}, {answer * 1e3:.1f} ms a read"
                )
                yield "storage", node.name, Finding("ok", detail, {"read_seconds": answer})


def _examine(gpu: bool) -> dict[str, Finding]:
    from raycap.engine.cluster.remote_calls import granted_gpus

    return _computing(granted_gpus() if gpu else 0)


def _computing(gpus: int) -> dict[str, Finding]:
    from raycap.checkup.fast_paths import check_fast_paths
    from raycap.checkup.gpus import check_gpus

    found = check_gpus(gpus)
    return found | check_fast_paths(gpus > 0 and all(each.status != "failed" for each in found.values()))


def _without_ray(device: DeviceName) -> _Found:
    """What this process can still tell of its own machine."""
    import torch

    own = versions.installed()
    yield "versions", "driver", versions.judged(own, own, versions.requirements())
    for check, found in _computing(0 if device == "cpu" else torch.cuda.device_count()).items():
        yield check, "driver", found
