"""Sends a run, a sweep, a prediction or a benchmark to a cluster through Ray's Jobs API."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import uuid4

from pydantic import ValidationError

import raycap
from raycap.api.predict import record_of
from raycap.engine.cluster import job_secrets
from raycap.engine.cluster.jobs_api import JobsApi
from raycap.engine.resources import Resources
from raycap.errors import InputError, RaycapError, suggest
from raycap.files import Place
from raycap.job.graph import build_graph
from raycap.job.new_images import places_of
from raycap.job.spec.files import extended, overridden, read_job
from raycap.job.spec.schema import JOB_FORMAT, Job, holds_secret, validate
from raycap.job.workspace import JobSource, default_out
from raycap.plugins.loading import code_in_use, code_of, read_anew
from raycap.plugins.names import is_reference
from raycap.progress import Progress
from raycap.store.folder import Folder
from raycap.submitting import follow
from raycap.submitting.package import BENCHMARKS, PACKAGE, Order, packed, requirements, unmet
from raycap.sweeping.space import require_within_limits

ENTRYPOINT = "python -m raycap.submitting.driver"
# A stopped job has this long to end its workers before Ray kills it.
_ENVIRONMENT = {"RAY_JOB_STOP_WAIT_TIME_S": "45"}


def submit(
    job: JobSource,
    *,
    address: str | None = None,
    command: str = "run",
    data: Place | None = None,
    images: Place | Sequence[Place] | None = None,
    out: Place | None = None,
    store: Place | None = None,
    overrides: Mapping[str, Any] | None = None,
    secrets: Iterable[str] = (),
    dry_run: bool = False,
    wait: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Returns once the cluster has checked the job, or with `wait`, what the command returned there.

    `command` is `run`, `sweep`, `bench`, `benchmark`, for which `job` is a name, or `predict`, which applies
    the finished run `job` to `images`. `secrets` names variables of this process that the job's processes
    get.
    """
    shown, values = Progress(progress), _secrets(secrets)
    if (command == "predict") != (images is not None):
        raise InputError("`images` and the command `predict` go together.")
    if images is not None:
        if not out or data or store or dry_run:
            raise InputError("A prediction needs --out. It takes no --data, --store or --dry-run.")
        order, packages = prediction_order(str(job), places_of(images), str(out), overrides or {}), [PACKAGE]
    elif command == "benchmark":
        if data or out or store or dry_run:
            raise InputError("A benchmark takes no --data, --out, --store or --dry-run.")
        order, packages = _benchmark_order(str(job), overrides or {}), [PACKAGE, BENCHMARKS]
    elif command == "bench":
        if store or dry_run:
            raise InputError("`raycap bench` takes no --store or --dry-run.")
        order = job_order(
            command, job, data=data, out=out or f"{default_out(job)}-bench", overrides=overrides
        )
        del order.options["dry_run"]
        packages = [PACKAGE]
    elif command in ("run", "sweep"):
        order = job_order(command, job, data=data, out=out, store=store, overrides=overrides, dry_run=dry_run)
        packages = [PACKAGE]
    else:
        known = ("run", "sweep", "predict", "bench", "benchmark")
        raise InputError(f"Cannot submit a '{command}'. {suggest(command, known)}")
    order = replace(order, secrets=list(values), requires=requirements())

    api = JobsApi(address)
    if faults := unmet(order.requires, {"ray": api.ray_version}):
        raise InputError(f"The cluster at {api.url} cannot run this raycap: {faults[0]}.")
    if not api.has_token:
        shown.say(f"Warning: {api.url} asks for no token, so whoever reaches it can run code there.")
    elif api.is_exposed:
        shown.say(f"Warning: the token goes to {api.url} unencrypted. Use a tunnel, or https.")

    watch = follow.Watch(api, _send(api, order, packages), follow.showing(shown))
    try:
        if values and (key := watch.until("key")):
            api.upload(job_secrets.parcel_name(key), job_secrets.seal(values, key))
        accepted = watch.until("accepted")
    except KeyboardInterrupt:
        with suppress(RaycapError):
            api.stop(watch.id)
        raise RaycapError(f"Interrupted. The job {watch.id} has been told to stop.") from None
    if not accepted or wait or dry_run:
        return watch.outcome()
    return watch.state


def _send(api: JobsApi, order: Order, packages: list[Path]) -> str:
    content = packed(order, packages)
    package = f"_ray_pkg_{sha256(content).hexdigest()[:32]}.zip"
    api.hold(package)
    runtime_env = {"working_dir": api.upload(package, content), "env_vars": _ENVIRONMENT}
    job = f"raycap-{re.sub(r'[^A-Za-z0-9]+', '-', order.name)[:30]}-{uuid4().hex[:8]}"
    about = {"raycap": raycap.__version__, "command": order.command, "out": order.options.get("out", "")}
    api.submit(job, ENTRYPOINT, runtime_env, about)
    return job


def _secrets(names: Iterable[str]) -> dict[str, str]:
    """No message repeats what was given, which may be the secret itself."""
    values = {}
    for number, name in enumerate(names, 1):
        if not os.environ.get(name):
            raise InputError(
                f"--secret number {number} is not the name of a variable that is set here. Export the "
                "secret, and give only its name, as in --secret HF_TOKEN."
            )
        values[name] = os.environ[name]
    return values


def _benchmark_order(name: str, overrides: Mapping[str, Any]) -> Order:
    if not (BENCHMARKS / "__main__.py").is_file():
        raise InputError("Benchmarks are submitted from a checkout of raycap.")
    names = [
        file.stem.replace("_", "-")
        for file in BENCHMARKS.glob("*/*.py")
        if "\ndef measure(" in file.read_text("utf-8")
    ]
    if name not in names:
        raise InputError(f"There is no benchmark '{name}'. {suggest(name, names)}")
    resources = {"gpus": 0, **overrides, "workers": 1}
    try:
        Resources.model_validate(resources)
    except ValidationError:
        raise InputError("A benchmark's --set takes cpus=N, and gpus=1 for a GPU.") from None
    return Order("benchmark", name, resources)


def job_order(
    command: str,
    job: JobSource,
    *,
    data: Place | None = None,
    out: Place | None = None,
    store: Place | None = None,
    overrides: Mapping[str, Any] | None = None,
    dry_run: bool = False,
) -> Order:
    """No address is opened here: this machine may have no access to the cluster's storage."""
    read_anew()
    written = extended(job) if isinstance(job, Mapping) else read_job(job)
    document = overridden({"format": JOB_FORMAT, **written}, overrides or {})
    for field, given in (("data", data), ("store", store)):
        if isinstance(place := given or document.get(field), str | Path) and place:
            document[field] = _anywhere(str(place))
    typed, results = validate(document), _anywhere(str(out or default_out(job)))
    if not typed.data:
        raise InputError("The job names no corpus. Give --data, or set `data` in the job file.")
    if command == "sweep":
        if typed.sweep is None:
            raise InputError("The job has no `sweep` block.")
        require_within_limits(typed.sweep)
    written_to = {results: "--out"} | ({typed.store: "--store"} if typed.store else {})
    paths = _own_paths({**dict(_named_files(typed)), typed.data: "--data"}, written_to)
    return Order(
        command,
        "job" if isinstance(job, Mapping) else PurePosixPath(str(job)).stem,
        document,
        {"out": results, "dry_run": dry_run},
        None if all(place.startswith(("/", "~")) for place in paths) else os.getcwd(),
        paths,
        code=_own_code(typed),
    )


def prediction_order(run: str, images: Sequence[str], out: str, overrides: Mapping[str, Any]) -> Order:
    """The user's code is sent along if the run's folder, which names it, is on this machine."""
    read_anew()
    run, images, out = _anywhere(run), list(map(_anywhere, images)), _anywhere(out)
    paths = _own_paths({run: "the run", **dict.fromkeys(images, "--predict")}, {out: "--out"})
    if run in paths:
        pinned = record_of(Folder(run))["steps"].values()
        for reference in (each for step in pinned for each in step.get("code", ())):
            with suppress(InputError):  # The cluster says so, if the submitted steps need it.
                code_of(reference)
    code = [asdict(each) for each in code_in_use()]
    return Order(
        "predict",
        Path(run).name,
        {"run": run, "images": images},
        {"out": out, "overrides": dict(overrides)},
        None,
        paths,
        code=code,
    )


def _own_paths(read: Mapping[str, str], written_to: Mapping[str, str]) -> dict[str, str]:
    """Of the places that the settings name, those that are on this machine."""
    named = {**read, **written_to}
    for place, setting in named.items():
        if holds_secret(place):
            raise InputError(
                f"{setting}: Ray stores the job, so an address takes no password or query. Use --secret."
            )
    for place, setting in written_to.items():
        if "://" not in place:
            # The folder itself may be still to make.
            nearest = next(each for each in (Path(place), *Path(place).parents) if os.path.exists(each))
            named.setdefault(str(nearest), setting)
    return {place: setting for place, setting in named.items() if os.path.exists(os.path.expanduser(place))}


def _anywhere(place: str) -> str:
    place = place.removeprefix("file://")
    return place.rstrip("/") if "://" in place else os.path.abspath(os.path.expanduser(place))


def _named_files(job: Job) -> Iterator[tuple[str, str]]:
    """The models and files of the steps, and those that a sweep would put in their place."""
    named = {
        name: f"steps.{node.step_name}"
        for node in build_graph(job).nodes.values()
        for name in (*node.step.model_names().values(), *node.step.file_names())
    }
    yield from named.items()
    yield from ((value, setting) for value, setting in _swept_names(job) if "/" in value)


def _swept_names(job: Job) -> Iterator[tuple[str, str]]:
    """Each string among a sweep's choices, with its setting."""

    def strings(value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield value
        elif isinstance(value, list | dict):
            for each in [*value, *value.values()] if isinstance(value, dict) else value:
                yield from strings(each)

    for path, dimension in job.sweep.space.items() if job.sweep else ():
        yield from ((name, f"sweep.space.{path}") for name in strings(dimension.choice))


def _own_code(job: Job) -> list[dict[str, Any]]:
    for node in build_graph(job).nodes.values():
        for reference in (node.step.own_code() | node.step.training_code()).values():
            code_of(reference)
    # A swept string of this form may be something else, such as an endpoint's `llama3:latest`.
    swept = [name for name, _ in _swept_names(job)]
    swept += [path.partition(".reward.")[2] for path in (job.sweep.space if job.sweep else ())]
    for reference in filter(is_reference, swept):
        with suppress(InputError):
            code_of(reference)
    return [asdict(code) for code in code_in_use()]
