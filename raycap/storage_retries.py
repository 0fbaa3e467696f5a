"""Retries requests to storage that is down, and gives a clear error if it stays down or refuses.

An object store that reports being full as a server error counts as down, and so ends a command only after the
wait.
"""

import errno
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from raycap.errors import InputError, RaycapError

T = TypeVar("T")

PATIENCE = "RAYCAP_STORAGE_PATIENCE"
_PATIENCE_SECONDS = 120
_LONGEST_PAUSE = 5
_PASSING = {
    getattr(errno, name, errno.EIO)
    for name in (
        *("EAGAIN", "EBUSY", "EIO", "EREMOTEIO", "ESTALE"),
        *("EHOSTDOWN", "EHOSTUNREACH", "ENETDOWN", "ENETUNREACH", "ENOTCONN"),
    )
}
# fsspec lets its clients' own exceptions through, and most of those are no OSError.
_CLIENTS = {
    *("aiobotocore", "aiohttp", "azure", "botocore", "ftplib", "gcsfs", "google", "http"),
    *("httpx", "paramiko", "requests", "smbprotocol", "socket", "ssl", "urllib3"),
}
_REFUSALS = ("Auth", "Credential", "NotFound", "Token", "Validation")
# Of the statuses below 500: a timeout, two clashes with another writer, and too many requests.
_PASSING_STATUSES = (408, 409, 412, 429)
_hurried = ContextVar("hurried", default=False)


class StorageError(RaycapError):
    """The storage is down or full, or refuses. It says nothing about the file itself."""


class Outage(StorageError):
    """An outage that has not been waited for yet."""


def seconds_from(variable: str, default: float) -> float:
    try:
        seconds = float(os.environ.get(variable) or default)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f"{variable} must be a number of seconds, not {os.environ[variable]!r}.")
    return seconds


def is_from_client(error: BaseException) -> bool:
    return any(kind.__module__.partition(".")[0] in _CLIENTS for kind in type(error).__mro__)


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error of Azure's client or of gcsfs."""
    status = getattr(error, "status_code", None) or getattr(error, "code", None)
    return status if isinstance(status, int) and 400 <= status < 600 else None


def may_pass(error: BaseException) -> bool:
    if is_from_client(error):
        if status := status_of(error):
            return status >= 500 or status in _PASSING_STATUSES
        return not any(word in type(error).__name__ for word in _REFUSALS)
    return isinstance(error, ConnectionError | TimeoutError | Outage) or (
        isinstance(error, OSError) and error.errno in _PASSING
    )


def patiently(what: str, action: Callable[[], T], answers: tuple[type[OSError], ...] = ()) -> T:
    """`what` reads as "write PLACE". `action` must bear repeating. `answers` are left to the caller."""
    began, pause = time.monotonic(), 0.1
    while True:
        try:
            return action()
        except answers:
            raise
        except Exception as error:
            if not (isinstance(error, OSError | Outage) or is_from_client(error)):
                raise
            cause, waited = reason(error), time.monotonic() - began
            if may_pass(error):
                if not _hurried.get() and waited < seconds_from(PATIENCE, _PATIENCE_SECONDS):
                    time.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
                    continue
                cause += f". The storage has failed for {waited:.0f} seconds, and may be down or full"
            raise StorageError(f"Cannot {what}: {cause}. Finished work is kept for the next run.") from error


def reason(error: BaseException) -> str:
    error = error.__cause__ or error if isinstance(error, Outage) else error
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return str(text).strip().partition("\n")[0].rstrip(".")


@contextmanager
def hurried() -> Iterator[None]:
    """One attempt at each request, for what is not worth a wait, such as tidying up after a failure."""
    token = _hurried.set(True)
    try:
        yield
    finally:
        _hurried.reset(token)
