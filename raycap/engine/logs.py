"""Keeps what Ray and its workers print off the user's terminal."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TextIO


class _Diverted(io.TextIOBase):
    """Libraries keep the stream that they first see, so this one outlives the log file."""

    def __init__(self, target: TextIO) -> None:
        self.file: TextIO | None = target

    @property
    def target(self) -> TextIO:
        return self.file or sys.stderr

    @property
    def encoding(self) -> str:  # type: ignore[override]
        return "utf-8"

    def write(self, text: str) -> int:
        return self.target.write(text)

    def fileno(self) -> int:
        return self.target.fileno()


@contextmanager
def diverted(log: Path) -> Iterator[None]:
    with log.open("a", encoding="utf-8", errors="replace", buffering=1) as file:
        stream = _Diverted(file)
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
