"""`raycap doctor`."""

from collections import Counter
from typing import Annotated

import typer

import raycap
from raycap.cli.shared.options_and_output import Address, Json, print_json, print_table, reported


def doctor(
    address: Address = None,
    store: Annotated[
        str | None, typer.Option(help="A folder or fsspec address that every node must be able to use.")
    ] = None,
    device: Annotated[
        str, typer.Option(help="auto, cpu to leave GPUs alone, or cuda to demand one.")
    ] = "auto",
    timeout: Annotated[float, typer.Option(help="Seconds to wait for the nodes, at each stage.")] = 300,
    as_json: Json = False,
) -> None:
    """Check this machine or a cluster: versions, GPUs, a collective, storage, and each fast path."""
    with reported(as_json):
        outcome = raycap.doctor(address=address, store=store, device=device, timeout=timeout)
    if as_json:
        print_json(outcome)
    else:
        columns = ("check", "node", "status", "detail")
        print_table(columns, ([check[column] for column in columns] for check in outcome["checks"]))
        counts = Counter(check["status"] for check in outcome["checks"])
        summary = ", ".join(f"{count} {status}" for status, count in counts.items())
        print(f"The cluster has {outcome['cluster'] or 'not started'}. Checks: {summary}.")
    if not outcome["healthy"]:
        raise typer.Exit(1)
