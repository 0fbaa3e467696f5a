"""`raycap embed`."""

from typing import Annotated

import typer

import raycap
from raycap.cli.shared.options_and_output import Address, DryRun, Images, Json, Set, Store
from raycap.cli.shared.run_tables import run_and_show


def embed(
    images: Images,
    model: Annotated[
        str | None, typer.Option(help="A vision encoder's hub name or folder. By default, SigLIP-base.")
    ] = None,
    out: Annotated[str, typer.Option(help="The run folder.")] = "runs/embed",
    store: Store = None,
    assignments: Set = None,
    address: Address = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Embed images with a published model, for `search`, `duplicates` or your own use."""
    options = {"model": model, "out": out, "store": store, "address": address, "dry_run": dry_run}
    run_and_show(raycap.embed, images, assignments, as_json, **options)
