"""`raycap report`."""

from typing import Annotated

import typer

from raycap.cli.shared.options_and_output import Json, print_json, reported


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A finished run's folder.")],
    data: Annotated[str | None, typer.Option(help="The run's corpus, if it has moved.")] = None,
    as_json: Json = False,
) -> None:
    """Write a finished run's report.html again, from its stored results. No step runs."""
    from raycap.report.write import rebuild_report

    with reported(as_json):
        outcome = rebuild_report(run, data=data)
    if as_json:
        print_json(outcome)
    else:
        print(f"Report: {outcome['report']}")
