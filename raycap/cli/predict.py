"""`raycap predict`."""

from typing import Annotated

import typer

import raycap
from raycap.cli.shared.options_and_output import Address, Json, reported
from raycap.cli.shared.run_tables import show


def predict(
    run: Annotated[str, typer.Argument(help="The folder of a finished run.")],
    images: Annotated[str, typer.Argument(help="A folder or zip of images. Each file's stem is its ID.")],
    out: Annotated[str, typer.Option(help="The folder for the predictions.")],
    address: Address = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    as_json: Json = False,
) -> None:
    """Tag and caption new images with a finished run's models."""
    with reported(as_json):
        outcome = raycap.predict(run, images, out=out, address=address, device=device)
    show(outcome, as_json)
