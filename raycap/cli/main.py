"""The `raycap` command."""

import atexit
import os
import sys
from contextlib import suppress
from importlib import import_module
from pkgutil import iter_modules

import typer

import raycap.cli

app = typer.Typer(
    help="Tag and caption radiology images at scale, on Ray. A research tool, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
# A command is a function in a file of the same name.
for name in (module.name for module in iter_modules(raycap.cli.__path__) if module.name != "main"):
    if command := getattr(import_module(f"raycap.cli.{name}"), name, None):
        app.command()(command)


def main() -> None:
    failure: list[int] = []
    # Registered first, so that it runs after every library's own clean-up.
    atexit.register(_end_at_once, failure)
    try:
        app(prog_name="raycap")
    except SystemExit as ending:
        failure += [ending.code] if isinstance(ending.code, int) and ending.code else []
        raise


def _end_at_once(failure: list[int]) -> None:
    """After Ctrl-C or an error, a thread may still be inside Ray's or torch's C++ code. Python ends such a
    thread as it shuts down, and that aborts the process."""
    for status in failure:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        os._exit(status)
