"""`raycap predict`."""

from typing import Annotated

import typer

import raycap
from raycap.cli.shared.options_and_output import Address, AllProbabilities, Json, reported
from raycap.cli.shared.run_tables import show


def predict(
    run: Annotated[str, typer.Argument(help="The folder of a finished run, or of an export.")],
    images: Annotated[str, typer.Argument(help="An image file, folder, zip, tar file or list of paths.")],
    out: Annotated[str, typer.Option(help="The folder for the predictions.")],
    more: Annotated[list[str] | None, typer.Argument(help="Further files, folders or zips.")] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="PATH=VALUE", help="Set what only affects speed, as in scores.batch_size=512."
        ),
    ] = None,
    address: Address = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    all_probabilities: AllProbabilities = False,
    as_json: Json = False,
) -> None:
    """Tag and caption new images with a finished run's models."""
    with reported(as_json):
        from raycap.job.spec.files import parse_assignments

        overrides = parse_assignments(assignments or ())
        outcome = raycap.predict(
            run,
            [images, *(more or ())],
            out=out,
            overrides=overrides,
            address=address,
            device=device,
            all_probabilities=all_probabilities,
        )
    show(outcome, as_json)
