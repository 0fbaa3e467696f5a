"""`raycap schema`."""

from typing import Annotated

import typer


def schema(
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print a reference of every step and setting, for people.")
    ] = False,
) -> None:
    """Print the JSON Schema of a job file, for editors."""
    from raycap.job.spec.json_schema import schema_text
    from raycap.job.spec.reference import reference_text

    print(reference_text() if markdown else schema_text(), end="")
