"""The `raycap` command."""

import atexit
import os
import sys
from contextlib import suppress
from importlib import import_module
from pkgutil import iter_modules
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

import raycap.cli


class _BareFlags:
    """typer would show a flag as `--json <bool>`, as if it took a value."""

    def get_params(self, ctx: Any) -> Any:
        for flag in (parameters := super().get_params(ctx)):  # type: ignore[misc]
            if getattr(flag, "is_flag", False):
                flag.metavar = ""
        return parameters


class _Command(_BareFlags, TyperCommand):
    pass


class _Commands(_BareFlags, TyperGroup):
    pass


app = typer.Typer(
    cls=_Commands,
    help="Tag and caption radiology images at scale, on Ray. A research tool, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"raycap {raycap.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


# A command is a function in a file of the same name.
for name in (module.name for module in iter_modules(raycap.cli.__path__) if module.name != "main"):
    if command := getattr(import_module(f"raycap.cli.{name}"), name, None):
        app.command(cls=_Command)(command)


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
