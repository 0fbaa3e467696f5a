"""The options that `score`, `compare` and `check` share."""

from typing import TYPE_CHECKING, Annotated

import typer

from raycap.errors import InputError, suggest

if TYPE_CHECKING:
    from raycap.corpus.tables.columns import Columns

Manual = Annotated[str | None, typer.Option(help="The manual concepts, for f1_secondary.")]
Metrics = Annotated[
    str | None, typer.Option(help="Names, or the profiles `open` and `official`, separated by commas.")
]
Images = Annotated[str | None, typer.Option(help="The folder or zip of images, for similarity.")]
Names = Annotated[
    str | None, typer.Option(help="The concepts' names (cui_mapping.csv), for name_f1 and findings_f1.")
]
Models = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="METRIC=MODEL", help="A metric's model, as in umls_f1=./pack.zip."),
]
Device = Annotated[str, typer.Option(help="Where the metrics' models run: auto, cpu or cuda.")]
ColumnNames = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="ROLE=NAME", help="A column's own name, as in captions=report."),
]
GoldColumns = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="ROLE=NAME", help="A column's name in the gold, as in captions=report."),
]


def columns_of(given: list[str] | None) -> "Columns":
    from pydantic import ValidationError

    from raycap.corpus.tables.columns import Columns

    names = {}
    for role, _, name in (each.partition("=") for each in given or ()):
        if role not in Columns.model_fields:
            raise InputError(f"--column has no role '{role}'. {suggest(role, Columns.model_fields)}")
        if not name:
            raise InputError(f"--column takes ROLE=NAME, such as {role}=NAME.")
        names[role] = name
    try:
        return Columns.model_validate(names)
    except ValidationError as error:
        role, why = str((first := error.errors()[0])["loc"][0]), first["msg"]
        raise InputError(f"--column {role}={names[role]}: {why}.") from None


def listed(metrics: str | None) -> list[str] | None:
    return [name.strip().lower() for name in metrics.split(",")] if metrics else None


def assigned(models: list[str] | None) -> dict[str, str]:
    if wrong := [each for each in models or () if "=" not in each]:
        raise InputError(f"--model takes METRIC=MODEL, such as bertscore_open=./encoder, not '{wrong[0]}'.")
    return dict(each.split("=", 1) for each in models or ())


def span(interval: list[float] | None) -> str | None:
    return "{:.4f} to {:.4f}".format(*interval) if interval else None
