"""The `raycap` command."""

import typer

from raycap.cli import check, demo, predict, run, score, sweep

app = typer.Typer(
    help="Tag and caption radiology images at scale, on Ray. A research tool, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (demo.demo, check.check, run.run, sweep.sweep, predict.predict, score.score):
    app.command()(command)


def main() -> None:
    app(prog_name="raycap")
