"""Files on any fsspec file system."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any

from fsspec.core import url_to_fs

from raycap.errors import InputError

Place = str | PathLike[str]


def locate(place: Place) -> tuple[Any, str]:
    """The file system of a path or URL, and the absolute path in it."""
    try:
        fs, path = url_to_fs(str(place))
    except (ImportError, ValueError) as error:
        raise InputError(f"Cannot open {place}: {error}") from error
    return fs, path.rstrip("/") or "/"


def is_local(fs: Any) -> bool:
    return "file" in fs.protocol


def address(place: Place) -> str:
    """A name for the place that holds in any working directory."""
    fs, path = locate(place)
    return path if is_local(fs) else str(place).rstrip("/")


@contextmanager
def reading(place: Place) -> Iterator[None]:
    """Say plainly why a user's text file cannot be read."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"{place} does not exist.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{place} is not UTF-8 text. Save it as UTF-8 and try again.") from error
    except (OSError, EOFError) as error:
        raise InputError(f"Cannot read {place}: {error}") from error
