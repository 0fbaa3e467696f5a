"""`raycap report`."""

from typing import Annotated

import typer

from raycap.cli.shared.options_and_output import Json, print_json, reported


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A finished run's folder.")],
    data: Annotated[str | None, typer.Option(help="The run's corpus, if it has moved.")] = None,
    shareable: Annotated[
        bool,
        typer.Option("--shareable", help="Write report-shareable.html, without images, IDs and captions."),
    ] = False,
    ids: Annotated[str | None, typer.Option(metavar="A,B", help="Images that must get a picture.")] = None,
    images: Annotated[
        int | None, typer.Option(metavar="N", help="The most images that get a picture. By default, 400.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Write a finished run's report.html again, from its stored results. No step runs."""
    from raycap.report.write import rebuild_report

    named = [key.strip() for key in (ids or "").split(",") if key.strip()]
    with reported(as_json):
        outcome = rebuild_report(run, data=data, shareable=shareable, images=images, ids=named)
    if as_json:
        print_json(outcome)
    else:
        print(f"Report: {outcome['report']}")
