"""What a submitted job is checked for on the cluster before `raycap submit` returns."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from uuid import uuid4

from raycap.api.run import run
from raycap.engine.cluster.runtime import joined_cluster
from raycap.errors import InputError, RaycapError
from raycap.files import is_local, locate
from raycap.job.graph import build_graph
from raycap.job.plan import placements
from raycap.job.spec.schema import validate
from raycap.job.workspace import store_of
from raycap.store.folder import Folder
from raycap.submitting.package import Order

_SHARE = "Put it where every node can reach it: on a shared file system, or at an address such as s3://."


def require_runnable(order: Order) -> None:
    data, out, is_dry = order.job["data"], order.options["out"], order.options.get("dry_run")
    paths = {
        os.path.join(order.folder or "", os.path.expanduser(path)): why for path, why in order.paths.items()
    }
    for path in _missing(paths):
        raise InputError(
            f"{paths[path]}: {path} is on the submitting machine, and not on the cluster. {_SHARE}"
        )
    if order.folder:
        os.chdir(order.folder)
    with _reaching("--data", data):
        fs, root = locate(data)
        try:
            # Unlike `exists`, this tells a missing folder from a refusal.
            found = bool(fs.ls(root))
        except FileNotFoundError:
            found = False
    if not found:
        raise InputError(f"--data: the cluster finds nothing at {data}.")
    if not is_dry:
        _require_room(order)
        # Workers read the corpus and the models, and write to the store. The rest is the driver's.
        read = {path: why for path, why in paths.items() if why not in ("--out", "--store")}
        read |= {root: "--data"} if is_local(fs) else {}
        store = order.job.get("store")
        _require_shared("--store" if store else "--out", store or out, read)


def _missing(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]


@contextmanager
def _reaching(setting: str, place: str) -> Iterator[None]:
    try:
        yield
    except RaycapError as error:
        raise InputError(f"{setting}, on the cluster: {error}") from error
    except Exception as error:  # Each file system has errors of its own.
        advice = " If it needs your credentials, name them with --secret." if "://" in place else ""
        raise InputError(f"{setting}: the cluster cannot use {place}: {error}.{advice}") from error


def _require_room(order: Order) -> None:
    job, cluster, out = validate(order.job), joined_cluster(), order.options["out"]
    nodes = build_graph(job).nodes
    try:
        placements(nodes.values(), cluster, job.device)
    except InputError:
        if not store_of(Folder(out), order.job).names():
            raise
        # A step that is stored needs no room, and only the fingerprints can tell.
        steps = run(order.job, out=out, dry_run=True)["steps"]
        placements([nodes[step["name"]] for step in steps if not step["stored"]], cluster, job.device)


def _require_shared(setting: str, folder: str, paths: dict[str, str]) -> None:
    """Two machines can each have a folder of that name, so the workers must find a new file in it."""
    from raycap.engine.cluster.remote_calls import on_other_hosts

    with _reaching(setting, folder):
        fs, root = locate(folder)
        probe = f"{root}/.{uuid4().hex}.probe"
        if not fs.async_impl:
            fs.makedirs(root, exist_ok=True)
        fs.pipe_file(probe, b"")
    try:
        paths = paths | ({probe: setting} if is_local(fs) else {})
        for host, missing in on_other_hosts(partial(_missing, list(paths))).items() if paths else ():
            for path in missing:
                name = folder if path == probe else path
                raise InputError(
                    f"{paths[path]}: the node {host} does not share {name} with the head. {_SHARE}"
                )
    finally:
        fs.rm_file(probe)
