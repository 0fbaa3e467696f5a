"""What a submitted job is checked for on the cluster before `raycap submit` returns."""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from raycap.api.predict import pinned_job, record_of
from raycap.api.run import run
from raycap.engine.cluster.runtime import joined_cluster
from raycap.errors import InputError, RaycapError
from raycap.files import is_local, locate
from raycap.job.execution.preflight import require_reachable_models
from raycap.job.graph import build_graph
from raycap.job.plan import placements
from raycap.job.spec.schema import validate
from raycap.job.workspace import store_of
from raycap.pretrained import resolve
from raycap.progress import Progress
from raycap.storage_retries import StorageError, reason
from raycap.store.folder import Folder
from raycap.store.probe import NotShared, probing
from raycap.submitting.package import Order

_SHARE = "Put it where every node can reach it: on a shared file system, or at an address such as s3://."
_THIS_NODE = "<node>"
"""Stands for its address, which the head fills in."""


def require_runnable(order: Order) -> None:
    data, out, is_dry = order.job["data"], order.options["out"], order.options.get("dry_run")
    paths = _present(order)
    if order.folder:
        os.chdir(order.folder)
    _require_files({data: "--data"}, "the cluster")
    if not is_dry:
        _require_room(order)
        # Workers read the corpus and the models, and write to the store. The rest is the driver's.
        read = {path: why for path, why in paths.items() if why not in ("--out", "--store")}
        fs, root = locate(data)
        read |= {root: "--data"} if is_local(fs) else {}
        store = order.job.get("store")
        _require_shared("--store" if store else "--out", store or out, read, {data: "--data"})
        _require_models(order)


def require_predictable(order: Order) -> None:
    run, images = order.job["run"], order.job["images"]
    paths, inputs = _present(order), {run: "the run", **dict.fromkeys(images, "--predict")}
    _require_files(inputs, "the cluster")
    pinned_job(folder := Folder(run), record_of(folder), "auto", order.options["overrides"])
    read = {path: why for path, why in paths.items() if why != "--out"}
    _require_shared("--out", order.options["out"], read, inputs)


def _present(order: Order) -> dict[str, str]:
    """The submitter's paths, each of which this machine must have too."""
    paths = {
        os.path.join(order.folder or "", os.path.expanduser(path)): why for path, why in order.paths.items()
    }
    for path in _missing(paths):
        raise InputError(
            f"{paths[path]}: {path} is on the submitting machine, and not on the cluster. {_SHARE}"
        )
    return paths


def _missing(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]


def _require_files(inputs: dict[str, str], who: str) -> None:
    """`inputs` has the setting that names each place."""
    for place, setting in inputs.items():
        with _reaching(setting, place, who):
            fs, root = locate(place)
            try:
                # Unlike `exists`, this tells a missing folder from a refusal.
                found = bool(fs.ls(root))
            except FileNotFoundError:
                found = False
        if not found:
            raise InputError(f"{setting}: {who} finds nothing at {place}.")


@contextmanager
def _reaching(setting: str, place: str, who: str) -> Iterator[None]:
    try:
        yield
    except NotShared as error:
        raise InputError(f"{setting}: {who} does not share {place} with the head. {_SHARE}") from error
    except Exception as error:  # Each file system has errors of its own.
        if isinstance(error, RaycapError) and not isinstance(error, StorageError):
            raise InputError(f"{setting}, on {who}: {error}") from error
        advice = " Give each node a role, or name your credentials with --secret." if "://" in place else ""
        raise InputError(f"{setting}: {who} cannot use {place}. {reason(error)}.{advice}") from error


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


def _require_models(order: Order) -> None:
    """Where results are stored, the job itself finds out which models it still needs, and tries those."""
    job = validate(order.job)
    if not store_of(Folder(order.options["out"]), order.job).names():
        nodes = build_graph(job).nodes.values()
        for node in nodes:
            node.models = {field: resolve(name) for field, name in node.step.model_names().items()}
        require_reachable_models(placements(nodes, joined_cluster(), job.device))


def _require_shared(setting: str, folder: str, paths: dict[str, str], inputs: dict[str, str]) -> None:
    """Two machines can each have a folder of that name, and a worker may lack the head's credentials."""
    from raycap.engine.cluster.remote_calls import on_other_hosts

    with ExitStack() as stack:
        with _reaching(setting, folder, "the cluster"):
            use = stack.enter_context(probing(folder))
        answers = on_other_hosts(partial(_refusal, setting, folder, use, paths, inputs))
        if not answers and joined_cluster().limits:
            Progress(True).say(
                "Warning: no worker node is up yet, so only the head's access to the storage was checked. "
                "`raycap doctor` checks the workers."
            )
        for host, refusal in answers.items():
            if refusal:
                raise InputError(refusal.replace(_THIS_NODE, f"the node {host}"))


def _refusal(
    setting: str, folder: str, use: Callable[[], float], paths: dict[str, str], inputs: dict[str, str]
) -> str | None:
    """Runs on another node. It returns its complaint, because a call that raises counts as no answer."""
    for path in _missing(paths):
        return f"{paths[path]}: {_THIS_NODE} does not share {path} with the head. {_SHARE}"
    try:
        with _reaching(setting, folder, _THIS_NODE):
            use()
        _require_files(inputs, _THIS_NODE)
    except InputError as error:
        return str(error)
    return None
