"""Keeps what Ray and its workers print off the user's terminal.

The log is cleaned of a job's secrets, and of any variable whose name ends in KEY, TOKEN, SECRET or PASSWORD.
What native code prints is cleaned only when the command ends, and so not after SIGKILL.
"""

import io
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO

_SECRET_NAME = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD)$")
# A shorter value is a flag or a placeholder, and would be found all over the log.
_SHORTEST_SECRET = 8
_declared: dict[str, str] = {}


def hidden(text: str, secrets: Mapping[str, str]) -> str:
    """A library's error may quote the key that it was refused with."""
    for name, value in sorted(secrets.items(), key=lambda pair: -len(pair[1])):
        text = text.replace(value, f"${name}")
    return text


@contextmanager
def hiding(secrets: Mapping[str, str]) -> Iterator[None]:
    """Keeps these out of the log, whatever their names."""
    _declared.update(secrets)
    try:
        yield
    finally:
        _declared.clear()


def _secrets() -> dict[str, str]:
    named = {name: value for name, value in os.environ.items() if _SECRET_NAME.search(name)}
    return {name: value for name, value in named.items() if len(value) >= _SHORTEST_SECRET} | _declared


def _scrub(log: Path, secrets: Mapping[str, str]) -> None:
    """For what went straight to the descriptor, or was written in pieces."""
    text = log.read_bytes().decode(errors="surrogateescape")
    if (clean := hidden(text, secrets)) != text:
        log.write_bytes(clean.encode(errors="surrogateescape"))


class _Diverted(io.TextIOBase):
    """Libraries keep the stream that they first see, so this one outlives the log file."""

    def __init__(self, target: TextIO, secrets: Mapping[str, str]) -> None:
        self.file: TextIO | None = target
        self.secrets = secrets

    @property
    def target(self) -> TextIO:
        return self.file or sys.stderr

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return "utf-8"

    def write(self, text: str) -> int:
        self.target.write(hidden(text, self.secrets))
        return len(text)

    def fileno(self) -> int:
        return self.target.fileno()


@contextmanager
def diverted(log: Path) -> Iterator[None]:
    with log.open("a", encoding="utf-8", errors="replace", buffering=1) as file:
        stream = _Diverted(file, _secrets())
        # Ray's C++ core writes its warnings straight to the descriptor.
        sys.stderr.flush()
        terminal = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            with redirect_stdout(stream), redirect_stderr(stream):
                yield
        finally:
            os.dup2(terminal, 2)
            os.close(terminal)
            stream.file = None
            with suppress(OSError):
                file.flush()
                _scrub(log, stream.secrets)
