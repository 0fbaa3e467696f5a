"""The options that `score` and `compare` share."""

from typing import Annotated

import typer

from raycap.errors import InputError

Manual = Annotated[str | None, typer.Option(help="The manual concepts, for f1_secondary.")]
Metrics = Annotated[
    str | None, typer.Option(help="Names, or the profiles `open` and `official`, separated by commas.")
]
Images = Annotated[str | None, typer.Option(help="The folder of images, for similarity.")]
Names = Annotated[str | None, typer.Option(help="The concepts' names (cui_mapping.csv), for name_f1.")]
Models = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="METRIC=MODEL", help="A metric's model, as in umls_f1=./pack.zip."),
]
Device = Annotated[str, typer.Option(help="Where the metrics' models run: auto, cpu or cuda.")]


def listed(metrics: str | None) -> list[str] | None:
    return [name.strip().lower() for name in metrics.split(",")] if metrics else None


def assigned(models: list[str] | None) -> dict[str, str]:
    if wrong := [each for each in models or () if "=" not in each]:
        raise InputError(f"--model takes METRIC=MODEL, such as bertscore_open=./encoder, not '{wrong[0]}'.")
    return dict(each.split("=", 1) for each in models or ())


def span(interval: list[float] | None) -> str | None:
    return "{:.4f} to {:.4f}".format(*interval) if interval else None
