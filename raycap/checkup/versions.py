"""The versions of Python and of the packages on a node."""

import platform
from collections.abc import Iterable, Mapping
from contextlib import suppress
from importlib import metadata

from packaging.requirements import Requirement

from raycap.checkup.findings import Finding

NEEDED = ("torch", "transformers", "ray", "deepspeed", "timm", "peft", "onnxruntime", "numpy", "pyarrow")
_OPTIONAL = ("triton", "bitsandbytes", "s3fs")


def installed() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in (*NEEDED, *_OPTIONAL):
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def requirements() -> list[str]:
    """Empty where raycap runs from its source, which has no metadata."""
    try:
        return metadata.requires("raycap") or []
    except metadata.PackageNotFoundError:
        return []


def judged(versions: Mapping[str, str], drivers: Mapping[str, str], required: Iterable[str]) -> Finding:
    """A node's versions against raycap's ranges, and against the driver's, whose pickles it must read."""
    figures = dict(versions)
    faults = [f"{name} is not installed" for name in NEEDED if name not in versions]
    for wanted in map(Requirement, required):
        version = versions.get(wanted.name)
        if version and not wanted.marker and not wanted.specifier.contains(version, prereleases=True):
            faults.append(f"{wanted.name} is {version}, and raycap needs {wanted.specifier}")
    if faults:
        return Finding("failed", "; ".join(faults), figures)
    # A CPU head and its GPU workers rightly have different builds, which follow the plus sign.
    if unlike := [
        f"{name} is {version} here and {drivers[name]} on the driver"
        for name, version in versions.items()
        if drivers.get(name, version).partition("+")[0] != version.partition("+")[0]
    ]:
        return Finding("warning", "; ".join(unlike), figures)
    return Finding("ok", ", ".join(f"{name} {versions[name]}" for name in ("python", *NEEDED[:4])), figures)
