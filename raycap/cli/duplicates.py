"""`raycap duplicates`."""

from typing import Annotated

import typer

import raycap
from raycap.cli.shared.archive_options import Embedded, Moved, Page
from raycap.cli.shared.options_and_output import Json, print_json, reported

_SHOWN = 50


def duplicates(
    run: Embedded,
    similarity: Annotated[
        float | None, typer.Option(help="How alike two images must be, from 0.5 to 1. By default, 0.95.")
    ] = None,
    page: Page = None,
    data: Moved = None,
    as_json: Json = False,
) -> None:
    """Find the embedded images that are copies of each other: exact, resized or recompressed."""
    with reported(as_json):
        given = {} if similarity is None else {"similarity": similarity}
        outcome = raycap.duplicates(run, page=page, data=data, **given)
    if as_json:
        print_json(outcome)
        return
    groups = outcome["groups"]
    for group in groups[:_SHOWN]:
        print(", ".join(group))
    if len(groups) > _SHOWN:
        print(f"These are the first {_SHOWN} groups. --json lists all {len(groups):,}.")
    copies = sum(map(len, groups)) - len(groups)
    print(f"Images that repeat another: {copies:,} of {outcome['images']:,}.")
    if page:
        print(f"Page: {outcome['page']}")
