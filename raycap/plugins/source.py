"""Reads the source of a user's module, and of the modules of theirs that it imports. Nothing is run."""

import ast
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from hashlib import sha256
from importlib import invalidate_caches, metadata
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source, resolve_name
from pathlib import Path

from raycap.errors import InputError

MAX_FILES = 500
MAX_CHARACTERS = 5_000_000
_INSTALLED = {"site-packages", "dist-packages"}


@dataclass(frozen=True)
class Code:
    module: str
    files: dict[str, str]
    """The source of each file, by its path below `root`, such as `lab/__init__.py`."""
    root: str
    installed: str | None = None
    """For a module that pip installed, its package's version. Only the module's own file is then read."""

    @cached_property
    def digest(self) -> str:
        """It leaves out where the files are, so that a project can be moved."""
        return sha256(json.dumps([self.files, self.installed], sort_keys=True).encode()).hexdigest()[:20]


def read_code(module: str) -> Code:
    """The working directory is looked in first."""
    if module == "__main__":
        raise InputError("Workers cannot import __main__. Put the code in a module of its own.")
    invalidate_caches()
    *_, spec = specs = _specs(module) or [None]
    if spec is None and module.endswith(".py"):
        raise InputError(f"Name the module without its ending, as {module.removesuffix('.py')}:Name.")
    if spec is None or not spec.origin:
        raise InputError(
            f"There is no module '{module}' in {os.getcwd()}, and none is installed. Run raycap from the "
            "folder that holds it, or put that folder on PYTHONPATH."
        )
    root = _root(spec)
    if _is_library(spec) or not spec.origin.endswith(".py"):
        own = {_path(spec): _text(spec)} if spec.origin.endswith(".py") else {}
        return Code(module, own, str(root), _version(module.partition(".")[0]))
    files: dict[str, str] = {}
    waiting, seen = [each for each in specs if each], set[str]()
    while waiting:
        spec = waiting.pop()
        if _is_library(spec) or not str(spec.origin).endswith(".py") or _path(spec) in files:
            continue
        files[_path(spec)] = _text(spec)
        if len(files) > MAX_FILES or sum(map(len, files.values())) > MAX_CHARACTERS:
            raise InputError(
                f"{module} and the modules that it imports are over {MAX_FILES} files or "
                f"{MAX_CHARACTERS:,} characters. Install them as a package."
            )
        names = set(_imports(spec, files[_path(spec)])) - seen
        seen |= names
        waiting += [each for name in names for each in _specs(name) if each and _root(each) == root]
    return Code(module, dict(sorted(files.items())), str(root))


def _specs(module: str) -> list[ModuleSpec | None]:
    """Of each package on the way, and then of the module. None stands for the first that is missing."""
    top, *inner = module.split(".")
    specs = [_top_level(top)]
    for part in inner:
        if (parent := specs[-1]) is None:
            break
        # By its last name alone, since the import system would want the parent imported.
        spec = PathFinder.find_spec(part, list(parent.submodule_search_locations or ()))
        if spec is not None:
            spec.name = f"{parent.name}.{part}"
            if spec.submodule_search_locations is not None:
                folders = (Path(each, part) for each in parent.submodule_search_locations or ())
                spec.submodule_search_locations = [str(each) for each in folders if each.is_dir()]
        specs.append(spec)
    return specs


def _top_level(name: str) -> ModuleSpec | None:
    # A file of the user's never stands in for one of Python's.
    first = [] if name in sys.stdlib_module_names else [os.getcwd()]
    if (spec := PathFinder.find_spec(name, [*first, *sys.path])) is not None:
        return spec
    # An editable install may be found by a hook of its own.
    hooks = (each for each in sys.meta_path if not type(each).__module__.startswith("raycap."))
    return next(filter(None, (each.find_spec(name, None) for each in hooks)), None)


def _is_library(spec: ModuleSpec) -> bool:
    top = spec.name.partition(".")[0]
    return (
        top == "raycap"
        or top in sys.stdlib_module_names
        or bool(_INSTALLED & set(Path(spec.origin or "").parts))
    )


def _path(spec: ModuleSpec) -> str:
    return spec.name.replace(".", "/") + (
        "/__init__.py" if spec.submodule_search_locations is not None else ".py"
    )


def _root(spec: ModuleSpec) -> Path | None:
    parents = Path(spec.origin or "").absolute().parents
    return parents[min(_path(spec).count("/"), len(parents) - 1)] if spec.has_location else None


def _text(spec: ModuleSpec) -> str:
    try:
        return decode_source(Path(str(spec.origin)).read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot read {spec.origin}: {error}") from error


def _imports(spec: ModuleSpec, text: str) -> Iterator[str]:
    """All that may be a module, wherever in the file it is imported."""
    try:
        tree = ast.parse(text, str(spec.origin))
    except SyntaxError as error:
        raise InputError(f"{spec.origin}, line {error.lineno}: {error.msg}.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            try:
                base = resolve_name("." * node.level + (node.module or ""), spec.parent)
            except ImportError:
                continue
            yield from (base, *(f"{base}.{each.name}" for each in node.names))


@cache
def _version(package: str) -> str:
    return " ".join(map(metadata.version, sorted(set(metadata.packages_distributions().get(package, ())))))
