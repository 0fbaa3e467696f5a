"""`raycap export`."""

from typing import Annotated

import typer

import raycap
from raycap.cli.shared.options_and_output import Json, print_json, reported


def export(
    run: Annotated[str, typer.Argument(help="The folder of a finished run.")],
    out: Annotated[str, typer.Option(help="A new folder on this machine.")],
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a captioner as a PEFT adapter.")] = False,
    with_training_data: Annotated[
        bool,
        typer.Option(
            "--with-training-data", help="Include the training reports and the like that retrieval needs."
        ),
    ] = False,
    models_only: Annotated[
        bool, typer.Option("--models-only", help="Write the trained models, and nothing for raycap.load.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write a run's models for transformers, timm and ONNX Runtime, in a folder that stands alone."""
    with reported(as_json):
        outcome = raycap.export(
            run, out=out, adapter=adapter, with_training_data=with_training_data, models_only=models_only
        )
    if as_json:
        print_json(outcome)
        return
    for name in outcome["models"]:
        print(f"{name}: {outcome['out']}/{name}")
    if outcome["needs"]:
        print(f"To load it, raycap also needs {', '.join(outcome['needs'])}.")
    print(f"The export is in {outcome['out']}")
