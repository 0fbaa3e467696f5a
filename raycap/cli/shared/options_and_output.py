"""Options, output and exit statuses that the commands share."""

import io
import json
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from raycap.errors import InputError, RaycapError
from raycap.progress import Progress

JobFile = Annotated[str, typer.Argument(metavar="JOB", help="A job file, or a name from `raycap jobs`.")]
Images = Annotated[str, typer.Argument(help="A folder, a zip or one file. An image's ID is its file's stem.")]
Data = Annotated[str | None, typer.Option(help="The corpus: a folder or an fsspec address.")]
Out = Annotated[str | None, typer.Option(help="The run folder. By default, runs/ and the job file's name.")]
Store = Annotated[
    str | None,
    typer.Option(help="A store of results to share with other runs. By default, the run's steps/."),
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Change a setting, as in captions.beams=5."),
]
Address = Annotated[
    str | None, typer.Option(help="Join the Ray cluster at HOST:PORT, or `auto` on one of its nodes.")
]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="Show the steps, what is stored and what fits, and stop.")
]
AllProbabilities = Annotated[
    bool,
    typer.Option("--all-probabilities", help="Give every label's probability, even with over 100 labels."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]


@contextmanager
def reported(as_json: bool) -> Iterator[None]:
    """Exit with status 2 for bad input and 1 for other failures, with a message and no traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name need not be text.
    try:
        with sigterm_interrupts(), _notices():
            yield
    except KeyboardInterrupt:
        _fail("Interrupted. Run the same command again to resume.", 1, as_json)
    except MemoryError:
        _fail("Ran out of memory. Give the command more, and run it again.", 1, as_json)
    except RaycapError as error:
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        _fail(message, 2 if isinstance(error, InputError) else 1, as_json)


@contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """`raycap stop`, SLURM and Kubernetes send SIGTERM, which ends a command as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    # Ray's crash reporter takes SIGTERM for a crash, and aborts the process three seconds later.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except SystemExit as ending:
        # Ray, as it starts, puts in a handler of its own, which exits with the signal's number.
        if ending.code == signal.SIGTERM:
            raise KeyboardInterrupt from None
        raise
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)


class _Notices(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.progress = Progress()

    def emit(self, record: logging.LogRecord) -> None:
        self.progress.say(record.getMessage())


@contextmanager
def _notices() -> Iterator[None]:
    """Shows what the engine does about a failure. Standard error itself leads to Ray's log by then."""
    log, handler = logging.getLogger("raycap"), _Notices()
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)


def _fail(message: str, status: int, as_json: bool) -> None:
    print(f"Error: {message}", file=sys.stderr)
    if as_json:
        print_json({"error": message})
    raise typer.Exit(status)


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value, allow_nan=False))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else 160).print(
        table
    )


def _cell(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return f"{value:.4f}" if isinstance(value, float) else "-" if value is None else str(value)
