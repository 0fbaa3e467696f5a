"""Packs a job and its source for `raycap submit`, and carries the driver's answers back in its log.

The driver reads this before it knows that the cluster has raycap's dependencies, so it imports none.
"""

import io
import json
import os
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from raycap.errors import InputError
from raycap.extras import FAISS_GPU_BUILDS

ORDER = "order.json"
PACKAGE = Path(__file__).parent.parent
BENCHMARKS = PACKAGE.parent / "benchmarks"

_SOURCE = (".py", ".html", ".css", ".js", ".md")
_EVENT = "raycap-event "


@dataclass(frozen=True)
class Order:
    command: str
    """A key of `driver.COMMANDS`."""
    name: str
    job: dict[str, Any]
    """With `extends` and `--set` merged in. A benchmark's is its resources, and a prediction's its inputs."""
    options: dict[str, Any] = field(default_factory=dict)
    """The command's keyword arguments."""
    folder: str | None = None
    """Where the job's relative paths start, if it has any."""
    paths: dict[str, str] = field(default_factory=dict)
    """Files and folders of the submitter's that the job names, each with the setting that does."""
    secrets: list[str] = field(default_factory=list)
    """Names only."""
    requires: list[str] = field(default_factory=list)
    code: list[dict[str, Any]] = field(default_factory=list)
    """The user's own modules, each with the fields of a `Code`."""


def read_order() -> Order:
    return Order(**json.loads((PACKAGE.parent / ORDER).read_text("utf-8")))


def packed(order: Order, packages: Iterable[Path]) -> bytes:
    """A zip of the order and the packages' source. Data that lies among the source stays behind."""
    files = {ORDER: json.dumps(asdict(order)).encode()}
    for package in packages:
        files |= {file.relative_to(package.parent).as_posix(): file.read_bytes() for file in _source(package)}
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as zipped:
        for name, content in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            zipped.writestr(entry, content, zipfile.ZIP_DEFLATED)
    return archive.getvalue()


def _source(folder: Path, in_templates: bool = False) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name == "templates" or (in_templates and path.is_dir()):
            yield from _source(path, in_templates=True)
        elif (path / "__init__.py").is_file():
            yield from _source(path)
        elif path.suffix in (_SOURCE if in_templates else _SOURCE[:1]):
            yield path


def requirements() -> list[str]:
    """raycap's own, without the extras."""
    try:
        return [line for line in metadata.requires("raycap") or () if "extra ==" not in line]
    except metadata.PackageNotFoundError:
        raise InputError("Install raycap with pip first, so that its requirements are known.") from None


def unmet(requires: Iterable[str], versions: dict[str, str | None] | None = None) -> list[str]:
    """What is wrong with the packages that are installed here, or else with those in `versions`."""
    from packaging.requirements import Requirement

    faults = []
    for wanted in map(Requirement, requires):
        if (versions and wanted.name not in versions) or (wanted.marker and not wanted.marker.evaluate()):
            continue
        found = versions[wanted.name] if versions else _installed(wanted.name)
        if found is None or not wanted.specifier.contains(found, prereleases=True):
            has = f"{wanted.name} {found}" if found else f"no {wanted.name}"
            faults.append(f"it has {has}, and raycap needs {wanted.name}{wanted.specifier}")
    return faults


def _installed(name: str) -> str | None:
    # The GPU image has faiss-gpu in place of faiss-cpu.
    for each in (name, *FAISS_GPU_BUILDS) if name == "faiss-cpu" else (name,):
        try:
            return metadata.version(each)
        except metadata.PackageNotFoundError:
            continue
    return None


def emit(kind: str, value: Any) -> None:
    """One write, so that no other output lands inside the line."""
    os.write(1, f"{_EVENT}{json.dumps({kind: value})}\n".encode())


def split_log(log: str) -> tuple[str, dict[str, Any]]:
    """A job's log as people read it, and its events by kind. Half an event waits for its other half."""
    text = []
    events: dict[str, Any] = {}
    for line in io.StringIO(log, newline="\n"):
        before, marked, event = line.partition(_EVENT)
        try:
            events |= json.loads(event) if marked else {}
            text.append(before)
        except (ValueError, TypeError):
            text.append(line if line.endswith("\n") else before)
    return "".join(text), events
