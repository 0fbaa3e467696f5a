"""`raycap report`."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

from raycap.cli.common import Json, print_json, reported
from raycap.cli.results import run_and_show


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A finished run's folder.")],
    data: Annotated[str | None, typer.Option(help="The run's corpus, if it has moved.")] = None,
    as_json: Json = False,
) -> None:
    """Write a finished run's report.html again, from its stored results. No step runs."""
    from raycap.job.report import rebuild_report

    with reported(as_json):
        outcome = rebuild_report(run, data=data)
    if as_json:
        print_json(outcome)
    else:
        print(f"Report: {outcome['report']}")


def run_and_report(
    command: Callable[..., dict[str, Any]],
    job: object,
    assignments: list[str] | None,
    as_json: bool,
    **options: Any,
) -> None:
    """`run_and_show`, ending with where the report is. A dry run writes none."""
    outcome: dict[str, Any] = {}

    def remembered(*arguments: Any, **named: Any) -> dict[str, Any]:
        outcome.update(command(*arguments, **named))
        return outcome

    run_and_show(remembered, job, assignments, as_json, **options)
    if "report" in outcome and not as_json:
        print(f"Report: {outcome['report']}")
