"""`raycap explain`."""

from typing import Annotated

import typer

from raycap.cli.shared.options_and_output import Address, Json, print_json, reported


def explain(
    run: Annotated[str, typer.Argument(help="The folder of a finished run.")],
    out: Annotated[str, typer.Option(help="The folder for the pictures and JSON files.")],
    images: Annotated[
        str | None, typer.Argument(help="A folder of new images. By default, the run's test images.")
    ] = None,
    ids: Annotated[
        list[str] | None,
        typer.Option("--ids", metavar="ID,ID", help="Only these images. It can be repeated."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many images.")] = None,
    step: Annotated[
        str | None, typer.Option(help="The job's step that explains. By default, the last.")
    ] = None,
    address: Address = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    as_json: Json = False,
) -> None:
    """Show where in each image its concepts and its caption's terms are."""
    from raycap.api.explain import explain_run

    keys = [key.strip() for given in ids or () for key in given.split(",")]
    with reported(as_json):
        outcome = explain_run(
            run, images, out=out, ids=keys, limit=limit, step=step, address=address, device=device
        )
    if as_json:
        print_json(outcome)
        return
    if outcome["rejects"]:
        print(f"Unreadable images: {outcome['rejects']:,}, listed in {outcome['out']}/rejects.csv")
    print(f"Explanations of {outcome['images']:,} images are in {outcome['out']}")
