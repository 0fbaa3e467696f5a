"""Reads and writes job files, and applies `--set`."""

import re
from collections.abc import Iterable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

import yaml

from raycap.errors import InputError, suggest
from raycap.files import Place, address, locate, reading
from raycap.job.schema import JOB_FORMAT, Job

MAX_BYTES = 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 20
MAX_EXTENDS = 5

_PACKAGE = Path(__file__).parent.parent
# A checkout keeps its jobs beside the package, and a wheel inside it.
BUNDLED = _PACKAGE / "jobs" if (_PACKAGE / "jobs").is_dir() else _PACKAGE.parent / "jobs"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"'{key.value}' is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-3 for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9.]*[0-9][eE][-+]?[0-9]+$"), None
)


def read_job(place: Place) -> dict[str, Any]:
    """The job with whatever it extends merged in."""
    return extended(_read_file(place), str(place))


def extended(
    document: Mapping[str, Any], place: str | None = None, through: tuple[str, ...] = ()
) -> dict[str, Any]:
    """Lay a job over those that its `extends` names, which are looked for beside the file at `place`."""
    own, where = dict(document), place or "The job"
    names = own.pop("extends", [])
    names = [names] if isinstance(names, str) else names
    if (
        not isinstance(names, list)
        or not all(isinstance(name, str) for name in names)
        or len(names) > MAX_EXTENDS
    ):
        raise InputError(f"{where}: `extends` takes a job file, or a list of up to {MAX_EXTENDS}.")
    merged: dict[str, Any] = {}
    for name in names:
        folder = address(place).rpartition("/")[0] if place else "."
        base = address(name if "://" in name or name.startswith(("/", "~")) else f"{folder}/{name}")
        if base in through:
            raise InputError(f"{where} extends {name}, which leads back to it.")
        if len(through) >= MAX_EXTENDS:
            raise InputError(f"{where}: job files extend each other more than {MAX_EXTENDS} deep.")
        inherited = extended(_read_file(base), base, (*through, base))
        if isinstance(version := inherited.get("format"), int) and version > JOB_FORMAT:
            raise InputError(f"{base} has format {version}. Upgrade raycap to run it.")
        merged = _merged(merged, inherited)
    return _merged(merged, own)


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


def _read_file(place: Place) -> dict[str, Any]:
    fs, path = locate(place)
    with reading(place), fs.open(path, "rt", encoding="utf-8-sig") as file:
        text = file.read(MAX_BYTES + 1)
    if len(text) > MAX_BYTES:
        raise InputError(f"{place} is over {MAX_BYTES:,} bytes, the limit for a job file.")
    document = _parse(text, str(place))
    if not isinstance(document, dict):
        raise InputError(f"{place} is not a job file: it needs a `steps` mapping.")
    return document


def job_text(document: Mapping[str, Any]) -> bytes:
    return yaml.safe_dump(
        dict(document), sort_keys=False, allow_unicode=True, default_flow_style=None
    ).encode()


def _parse(text: str, where: str) -> Any:
    try:
        loader = _Loader(text)
        if (root := loader.get_single_node()) is None:
            return None
        _check_size(root, where)
        return loader.construct_document(root)
    except RecursionError:
        raise InputError(f"{where} nests more than {MAX_DEPTH} levels deep.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{where}{line}: {error.problem}.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{where}: {error}") from error


def _check_size(root: yaml.Node, where: str) -> None:
    """Counts values as aliases would expand them, before anything is built."""
    waiting, count = [(root, 1)], 1
    while waiting:
        node, depth = waiting.pop()
        if depth > MAX_DEPTH:
            raise InputError(f"{where} nests more than {MAX_DEPTH} levels deep.")
        if isinstance(node, yaml.CollectionNode):
            children = [pair[1] for pair in node.value] if isinstance(node, yaml.MappingNode) else node.value
            if (count := count + len(children)) > MAX_VALUES:
                raise InputError(f"{where} holds more than {MAX_VALUES:,} values.")
            waiting += [(child, depth + 1) for child in children]


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Each is `path=value`, with the value in YAML."""
    values = {}
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        if not equals or not path.strip():
            raise InputError(f"--set takes path=value, such as captions.beams=5, not '{assignment}'.")
        values[path.strip()] = _parse(text, f"--set {path}")
    return values


def locate_setting(document: Mapping[str, Any], path: str) -> list[str]:
    """A path starts with a step's name, or with a field of the job itself."""
    keys, steps = path.split("."), document.get("steps")
    names = [name for name in steps if isinstance(name, str)] if isinstance(steps, dict) else []
    if keys[0] in Job.model_fields and not (keys[0] == "store" and "store" in names):
        # The keys of a sweep's space are paths themselves.
        return [*keys[:2], ".".join(keys[2:])] if keys[:2] == ["sweep", "space"] and keys[2:] else keys
    if keys[0] in names:
        return ["steps", *keys]
    raise InputError(
        f"{path}: the job has no step or field '{keys[0]}'. {suggest(keys[0], [*names, *Job.model_fields])}"
    )


def overridden(document: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with these values set. Blocks that the file shares through an alias are changed apart."""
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
