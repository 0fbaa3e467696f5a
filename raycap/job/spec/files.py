"""Reads and writes job files, and applies `--set`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml

from raycap.errors import InputError, suggest
from raycap.files import Place, address, locate, reading
from raycap.job.spec.bundled import bundled_jobs
from raycap.job.spec.parsing import MAX_BYTES, MAX_DEPTH, Tally, parse
from raycap.job.spec.schema import JOB_FORMAT, Job

MAX_EXTENDS = 5
MAX_FILES = 100


def read_job(place: Place) -> dict[str, Any]:
    """A file, or else the bundled job of that name, with whatever it extends merged in."""
    place, tally = _found(str(place), str(place)), Tally()
    return extended(_read_file(place, tally), place, tally=tally)


def files_of(place: Place) -> Iterator[str]:
    """A sound job file, and each that it extends."""
    yield address(place)
    for _, base in _bases(_read_file(place, Tally()), str(place)):
        yield from files_of(base)


def extended(
    document: Mapping[str, Any],
    place: str | None = None,
    through: tuple[str, ...] = (),
    tally: Tally | None = None,
) -> dict[str, Any]:
    """Lay a job over those that its `extends` names, which are looked for beside the file at `place`."""
    where, tally = place or "The job", tally or Tally()
    merged: dict[str, Any] = {}
    for name, base in _bases(document, place):
        if base in through:
            raise InputError(f"{where} extends {name}, which leads back to it.")
        if len(through) >= MAX_EXTENDS:
            raise InputError(f"{where}: job files extend each other more than {MAX_EXTENDS} deep.")
        inherited = extended(_read_file(base, tally), base, (*through, base), tally)
        if isinstance(version := inherited.get("format"), int) and version > JOB_FORMAT:
            raise InputError(f"{base} has format {version}. Upgrade raycap to run it.")
        merged = _merged(merged, inherited)
    return _merged(merged, {field: value for field, value in document.items() if field != "extends"})


def _bases(document: Mapping[str, Any], place: str | None) -> Iterator[tuple[str, str]]:
    """Each name under `extends`, and its address."""
    names = document.get("extends", [])
    names = [names] if isinstance(names, str) else names
    if (
        not isinstance(names, list)
        or not all(isinstance(name, str) and name.isprintable() for name in names)
        or len(names) > MAX_EXTENDS
    ):
        raise InputError(
            f"{place or 'The job'}: `extends` takes a job file, or a list of up to {MAX_EXTENDS}."
        )
    for name in names:
        folder = address(place).rpartition("/")[0] if place else "."
        beside = name if "://" in name or name.startswith(("/", "~")) else f"{folder}/{name}"
        yield name, address(_found(beside, name))


def _found(place: str, name: str) -> str:
    """The user's own file goes before a bundled job of the same name."""
    jobs, (fs, path) = bundled_jobs(), locate(place)
    return str(jobs[name]) if name in jobs and not fs.isfile(path) else place


def _merged(base: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Mappings merge. A step of another kind replaces, a step that is null goes, and a sweep replaces."""

    def merge(under: Any, over: Any) -> Any:
        if not isinstance(under, dict) or not isinstance(over, dict):
            return over
        if "use" in under and over.get("use", under["use"]) != under["use"]:
            return over
        return under | {key: merge(under.get(key), value) for key, value in over.items()}

    job: dict[str, Any] = merge(base, own) | ({"sweep": own["sweep"]} if "sweep" in own else {})
    if isinstance(job.get("steps"), dict) and isinstance(inherited := base.get("steps"), dict):
        job["steps"] = {
            name: step for name, step in job["steps"].items() if step is not None or name not in inherited
        }
    return job


def _read_file(place: Place, tally: Tally) -> dict[str, Any]:
    tally.files += 1
    if tally.files > MAX_FILES:
        raise InputError(f"With {place}, the job is made of more than {MAX_FILES} files.")
    fs, path = locate(place)
    with reading(place):
        try:
            with fs.open(path, "rb") as file:
                content = file.read(MAX_BYTES + 1)
        except FileNotFoundError:
            raise InputError(f"{place} does not exist. {_bundled_hint(path)}") from None
        if len(content) > MAX_BYTES:
            raise InputError(f"{place} is over {MAX_BYTES:,} bytes, the limit for a job file.")
        text = content.decode("utf-8-sig")
    document = parse(text, str(place), tally)
    if not isinstance(document, dict):
        raise InputError(f"{place} is not a job file: it needs a `steps` mapping.")
    return document


def _bundled_hint(path: str) -> str:
    by_stem = {file.stem: name for name, file in reversed(bundled_jobs().items())}
    near = get_close_matches(Path(path).stem, by_stem, n=1, cutoff=0.75)
    return (
        f"Did you mean the bundled job '{by_stem[near[0]]}'?"
        if near
        else "`raycap jobs` lists the bundled jobs."
    )


def job_text(document: Mapping[str, Any]) -> bytes:
    return yaml.safe_dump(
        dict(document), sort_keys=False, allow_unicode=True, default_flow_style=None
    ).encode()


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Each is `path=value`, with the value in YAML."""
    values, tally = {}, Tally()
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        if not equals or not path.strip():
            raise InputError(f"--set takes path=value, such as captions.beams=5, not '{assignment}'.")
        values[path.strip()] = parse(text, f"--set {path}", tally)
    return values


def locate_setting(document: Mapping[str, Any], path: str) -> list[str]:
    """A path starts with a step's name, or with a field of the job itself."""
    keys, steps = path.split("."), document.get("steps")
    if len(keys) > MAX_DEPTH:
        raise InputError(f"{path:.60}... nests more than {MAX_DEPTH} levels deep.")
    names = [name for name in steps if isinstance(name, str)] if isinstance(steps, dict) else []
    if keys[0] in Job.model_fields and not (
        keys[0] in ("store", "columns", "holdout", "report", "train_on", "unlabelled") and keys[0] in names
    ):
        # The keys of a sweep's space are paths themselves.
        return [*keys[:2], ".".join(keys[2:])] if keys[:2] == ["sweep", "space"] and keys[2:] else keys
    if keys[0] in names:
        # The name of a reward of the user's may hold dots.
        return (
            ["steps", *keys[:2], ".".join(keys[2:])]
            if keys[1:2] == ["reward"] and keys[2:]
            else ["steps", *keys]
        )
    raise InputError(
        f"{path}: the job has no step or field '{keys[0]}'. {suggest(keys[0], [*names, *Job.model_fields])}"
    )


def overridden(document: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with these values set. Blocks that the file shares through an alias are changed apart."""
    if not isinstance(values, Mapping) or not all(isinstance(path, str) for path in values):
        raise InputError(
            f"overrides maps settings to values, as in {{'captions.beams': 5}}. It was given {values!r:.60}."
        )
    changed = dict(document)
    for path, value in values.items():
        *parents, last = locate_setting(changed, path)
        block = changed
        for key in parents:
            inner = block.get(key)
            if not isinstance(inner, dict | None):
                raise InputError(f"{path}: '{key}' is a value, and has no fields.")
            block[key] = dict(inner or {})
            block = block[key]
        block[last] = deepcopy(value)
    return changed


def with_marked_paths(document: Mapping[str, Any]) -> dict[str, Any]:
    """Begins the relative path of a metric's model with `./`.

    The job is stored, and read from other folders. There `models/bleurt` would be taken for a hub's name.
    """

    def mark(name: Any) -> Any:
        is_path = isinstance(name, str) and not name.startswith((".", "/")) and os.path.exists(name)
        return f"./{name}" if is_path else name

    def marked(block: Any) -> Any:
        if not isinstance(block, dict) or not isinstance(models := block.get("metric_models"), dict):
            return block
        return block | {"metric_models": {field: mark(name) for field, name in models.items()}}

    job: dict[str, Any] = marked(dict(document))
    if isinstance(steps := job.get("steps"), dict):
        job["steps"] = {name: marked(step) for name, step in steps.items()}
    return job
