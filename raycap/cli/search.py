"""`raycap search`."""

from typing import Annotated

import typer

import raycap
from raycap.cli.shared.archive_options import Embedded, Moved, Page
from raycap.cli.shared.options_and_output import Json, print_json, print_table, reported


def search(
    run: Embedded,
    image: Annotated[str | None, typer.Option(metavar="FILE", help="Find images like this one.")] = None,
    text: Annotated[str | None, typer.Option(help="Find images that match these words.")] = None,
    count: Annotated[int, typer.Option(help="How many matches to give.")] = 10,
    page: Page = None,
    data: Moved = None,
    as_json: Json = False,
) -> None:
    """Find the embedded images that are nearest to an image or a text."""
    with reported(as_json):
        outcome = raycap.search(run, image=image, text=text, count=count, page=page, data=data)
    if as_json:
        print_json(outcome)
        return
    print_table(("ID", "similarity"), (each.values() for each in outcome["matches"]))
    if page:
        print(f"Page: {outcome['page']}")
