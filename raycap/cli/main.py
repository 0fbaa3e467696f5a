"""The `raycap` command."""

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
    app(prog_name="raycap")
