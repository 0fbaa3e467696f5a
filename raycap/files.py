"""Files on any fsspec file system."""

import errno
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from os import PathLike
from typing import Any
from zipfile import BadZipFile

from fsspec.core import url_to_fs

from raycap.errors import InputError
from raycap.extras import how_to_install
from raycap.storage_retries import Outage, is_from_client, may_pass, patiently, reason, status_of

Place = str | PathLike[str]

_EXTRA_FOR = {
    **dict.fromkeys(("s3", "s3a"), "s3"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure"),
}


def locate(place: Place) -> tuple[Any, str]:
    """The file system of a path or URL, and the absolute path in it."""
    extra = _EXTRA_FOR.get(str(place).partition("://")[0]) if "://" in str(place) else None
    # Other processes write to the same folders, so a remembered listing would be wrong.
    options = {"use_listings_cache": False} if extra else {}
    if extra == "gcs":
        # Else gcsfs asks the cloud's metadata address what machine it is on, and tells Google.
        os.environ.setdefault("GCSFS_NO_TELEMETRY", "1")
    try:
        fs, path = patiently(f"open {place}", lambda: url_to_fs(str(place), **options))
    except (ImportError, ValueError) as error:
        why = how_to_install(extra) if extra and isinstance(error, ImportError) else error
        raise InputError(f"Cannot open {place}: {why}") from error
    return fs, path.rstrip("/") or "/"


def is_local(fs: Any) -> bool:
    return "file" in fs.protocol


def info_of(fs: Any, path: str) -> dict[str, Any] | None:
    """None if nothing is there. fsspec's `exists`, `isdir` and `isfile` say the same of an outage."""

    def ask() -> dict[str, Any] | None:
        fs.invalidate_cache(path.rpartition("/")[0])
        try:
            return dict(fs.info(path))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            if not fs.async_impl:
                raise
        return _by_listing(fs, path)

    return patiently(f"reach {name_of(fs, path)}", ask)


def _by_listing(fs: Any, path: str) -> dict[str, Any] | None:
    """Rights on `prefix/*` allow listing the prefix, and not asking about the name `prefix` itself."""
    try:
        entries = {info["name"]: info for info in fs.ls(path, detail=True)}
    except FileNotFoundError:
        return None
    return dict(entries.get(path) or {"name": path, "size": 0, "type": "directory"})


def find(fs: Any, folder: str) -> dict[str, dict[str, Any]]:
    """The files below a folder, or the file itself, by path.

    fsspec's own walk takes a folder that is down for an empty one.
    """
    fs.invalidate_cache(folder)
    if fs.async_impl:
        found = fs.find(folder, detail=True)
        if isinstance(found, list):  # adlfs gives a single file without its details.
            found = {path: fs.info(path) for path in found}
        return {path: info for path, info in found.items() if not path.endswith("/")}
    try:
        entries = {info["name"].rstrip("/"): info for info in fs.ls(folder, detail=True)}
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}
    found = {}
    for path, info in entries.items():
        if info["type"] != "directory" or info.get("islink"):
            found[path] = info
        elif path != folder:
            found |= find(fs, path)
    return found


def fetch(fs: Any, path: str, start: int | None = None, end: int | None = None) -> bytes:
    """With `start=0`, a whole file takes one request. Without, S3 asks for its size and reads in parallel."""
    if (start, end) == (0, None) and "s3" not in fs.protocol:
        start = None  # The others take one request anyway, and gcsfs prints a refused range as an error.
    try:
        return bytes(fs.cat_file(path, start=start, end=end))
    except Exception as error:
        # An object store refuses a range that starts past the end, where a disk gives nothing.
        refused = (
            getattr(error, "errno", None) == errno.EINVAL
            or status_of(error) == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE
        )
        if refused and start is not None and start >= fs.size(path):
            return b""
        raise


def name_of(fs: Any, path: str) -> str:
    return path if is_local(fs) else str(fs.unstrip_protocol(path))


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
    except Exception as error:
        if may_pass(error):
            raise Outage(f"Cannot read {place}: {reason(error)}.") from error
        if isinstance(error, OSError | EOFError | zlib.error | BadZipFile) or is_from_client(error):
            raise InputError(f"Cannot read {place}: {error}") from error
        raise
