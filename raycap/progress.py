"""Progress on standard error: live bars on a terminal, and an occasional line in a log."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TextIO

from rich import progress as bars
from rich.console import Console

LOG_EVERY_SECONDS = 20


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def pace(rate: float) -> str:
    """Below one a second, the time that each takes."""
    if rate >= 1:
        return f"{rate:,.1f}/s"
    return f"{1 / rate:.1f} s each" if rate > 1 / 60 else f"{duration(1 / rate)} each"


def _own_stderr() -> TextIO:
    """A stream that stays where standard error is now. While Ray runs, standard error leads to its log."""
    encoding = sys.stderr.encoding
    if sys.stderr is not sys.__stderr__:
        return sys.stderr
    return os.fdopen(os.dup(2), "w", encoding=encoding, errors="backslashreplace")


class Meter:
    """Counts one piece of work. Its rate starts at the first update, which leaves start-up out."""

    def __init__(self, progress: "Progress", name: str, total: int, unit: str) -> None:
        self.progress, self.name, self.total, self.unit = progress, name, total, unit
        self.bar = progress.bars.add_task(name, total=total, status="starting")
        self.first: tuple[float, int] | None = None
        self.logged = time.monotonic()

    def update(self, done: int, note: str = "") -> None:
        now = time.monotonic()
        self.first = self.first or (now, done)
        parts = [f"{done:,}/{self.total:,} {self.unit}"]
        if done > self.first[1] and now > self.first[0]:
            rate = (done - self.first[1]) / (now - self.first[0])
            parts += [pace(rate), f"{duration((self.total - done) / rate)} left"]
        status = ", ".join([*parts, note] if note else parts)
        self.progress.bars.update(self.bar, completed=done, status=status)
        if not self.progress.console.is_terminal and now - self.logged >= LOG_EVERY_SECONDS:
            self.logged = now
            self.progress.say(f"{self.name}: {status}")


class Progress:
    def __init__(self, shown: bool = True) -> None:
        self.console = Console(
            file=_own_stderr(), quiet=not shown, markup=False, highlight=False, emoji=False
        )
        self.bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            bars.TextColumn("{task.fields[status]}", markup=False),
            console=self.console,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def say(self, line: str) -> None:
        self.console.print(line, soft_wrap=True)

    def warn(self, warnings: Iterable[str]) -> None:
        for warning in warnings:
            self.say(f"Warning: {warning}")

    def write(self, text: str) -> None:
        """Passes on another process's output as it is."""
        if not self.console.quiet:
            self.console.file.write(text)
            self.console.file.flush()

    @contextmanager
    def meter(self, name: str, total: int, unit: str = "images") -> Iterator[Meter]:
        meter = Meter(self, name, total, unit)
        if self.console.is_terminal:
            self.bars.start()
        try:
            yield meter
        finally:
            self.bars.remove_task(meter.bar)
            if self.console.is_terminal and not self.bars.tasks:
                self.bars.stop()
