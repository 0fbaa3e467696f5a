"""Imports the user's code from the very text that its fingerprint was taken of, in whichever process.

A command reads each module once. That text travels with the work, so workers need no copy of the files. A
file that is edited during a run, or between two runs in one process, is never taken for its other version.
"""

import pkgutil
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.abc import SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from pathlib import Path
from threading import RLock
from typing import Any, TypeVar, cast
from uuid import UUID, uuid4

from raycap.errors import InputError, RaycapError
from raycap.plugins.source import Code, read_code

T = TypeVar("T")

_PROCESS = uuid4()
_lock = RLock()
_read: dict[str, Code] = {}
"""By module, what the command at work has read."""
_received: dict[str, Code] = {}
"""By module, what another process has sent. This machine's own files do not count against it."""


class _File(SourceLoader):
    def __init__(self, path: Path, text: str) -> None:
        self.path, self.text = path, text

    def get_filename(self, name: str) -> str:
        return str(self.path)

    def get_data(self, path: str) -> bytes:
        return self.text.encode() if path == str(self.path) else Path(path).read_bytes()

    def get_code(self, name: str) -> Any:
        return compile(self.text, self.path, "exec", dont_inherit=True)


class _Importer:
    def __init__(self) -> None:
        self.files: dict[str, _File] = {}
        self.folders: dict[str, Path] = {}
        """The packages that have no `__init__.py`."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in self.files:
            return spec_from_loader(name, self.files[name])
        if name in self.folders:
            (spec := ModuleSpec(name, None, is_package=True)).submodule_search_locations = [
                str(self.folders[name])
            ]
            return spec
        return None

    def serve(self, code: Code) -> None:
        files = {
            path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): _File(
                Path(code.root, path), text
            )
            for path, text in code.files.items()
        }
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        stale = files.keys() - self.files.keys()
        if any(vars(files[name]) != vars(self.files[name]) for name in files.keys() - stale):
            stale |= self.files.keys()  # Any of them may hold something of the one that changed.
        self.files |= files
        for path in code.files:
            self.folders |= {".".join(each.parts): Path(code.root, each) for each in Path(path).parents[:-1]}
        for name in stale:
            sys.modules.pop(name, None)
            # Else `from package import module` would still find the old one.
            package, _, leaf = name.rpartition(".")
            if package in sys.modules:
                vars(sys.modules[package]).pop(leaf, None)


_importer = _Importer()


def read_anew() -> None:
    """Call it as a command starts, so that it sees the user's edits."""
    _read.clear()


def code_of(reference: str) -> Code:
    module = reference.partition(":")[0]
    with _lock:
        if module not in _received and module not in _read:
            _read[module] = read_code(module)
        return _received.get(module) or _read[module]


def load(reference: str) -> Any:
    """What `module:Name` names, which is a class or a function."""
    code, name = code_of(reference), reference.partition(":")[2]
    with _lock:
        if code.installed is None:
            _importer.serve(code)
    with blamed_on(code.module, InputError):
        module = pkgutil.resolve_name(f"{code.module}:")
    found: Any = module
    for part in name.split("."):
        found = getattr(found, part, None)
    if not callable(found):
        raise InputError(f"The module {code.module} has no class or function '{name}'.")
    return found


@contextmanager
def blamed_on(name: str, kind: type[RaycapError] = RaycapError) -> Iterator[None]:
    """Goes around a call of the user's code, and says where in it an exception was raised."""
    try:
        yield
    except RaycapError:
        raise
    except (Exception, SystemExit) as error:
        # A GPU's lack of memory is the caller's to mend, with a smaller batch.
        if (torch := sys.modules.get("torch")) and isinstance(error, torch.OutOfMemoryError):
            raise
        own = {str(each.path) for each in _importer.files.values()}
        frames = traceback.extract_tb(error.__traceback__)
        last = next((each for each in reversed(frames) if each.filename in own), frames[-1])
        place = f"{last.filename}, line {last.lineno}"
        raise kind(f"{name} failed at {place}, with {type(error).__name__}: {error}") from error


def code_in_use() -> list[Code]:
    """What another process needs to be sent. An installed package must be installed there too."""
    with _lock:
        return [code for code in (_read | _received).values() if code.installed is None]


def receive(codes: Iterable[Code], sender: UUID | None = None) -> None:
    if sender == _PROCESS:
        return
    with _lock:
        _received.clear()
        for code in codes:
            _received[code.module] = code
            _importer.serve(code)


class _Received:
    def __init__(self, codes: list[Code]) -> None:
        self.codes = codes

    def __reduce__(self) -> tuple[Any, ...]:
        return receive, (self.codes, _PROCESS)


class _Carrying:
    # Ray Data uses a hashable argument as a key after it is unpickled, and the work may have no hash.
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, work: object) -> None:
        self.code, self.work = _Received(code_in_use()), work

    def __reduce__(self) -> tuple[Any, ...]:
        # Arguments are unpickled in order, so the code is in place before the work refers to it.
        return _second, (self.code, self.work)


def _second(first: object, second: T) -> T:
    return second


def with_code(work: T) -> T:
    """Only for sending: the process that unpickles it gets `work`, and can import the user's code."""
    return cast(T, _Carrying(work)) if code_in_use() else work
