"""`raycap store`."""

from typing import Annotated, Any

import typer
from rich.filesize import decimal

import raycap
from raycap.cli.shared.options_and_output import Json, print_json, print_table, reported
from raycap.errors import sample


def store(
    place: Annotated[str, typer.Argument(metavar="STORE", help="A store, or the folder of a run.")],
    free: Annotated[bool, typer.Option("--free", help="Remove the results that no run uses.")] = False,
    unfinished: Annotated[
        bool, typer.Option("--unfinished", help="With --free, remove the work of interrupted runs too.")
    ] = False,
    models: Annotated[
        bool, typer.Option("--models", help="With --free, remove the trained models that no known run uses.")
    ] = False,
    forget: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="With --free, remove this run's results and models, or this model."
        ),
    ] = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every file, and set damaged ones aside to be recomputed.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Say what would be removed, and stop.")] = False,
    as_json: Json = False,
) -> None:
    """List what a store holds and which runs use it, check it, or free what no run uses."""
    with reported(as_json):
        outcome = raycap.manage_store(
            place,
            free=free,
            unfinished=unfinished,
            models=models,
            forget_runs=forget or (),
            verify=verify,
            dry_run=dry_run,
        )
    if as_json:
        print_json(outcome)
    else:
        _show(outcome, free, verify)
    if outcome["failures"] or any(row["damaged"] for row in outcome["results"]):
        raise typer.Exit(1)


def _show(outcome: dict[str, Any], free: bool, verify: bool) -> None:
    results, gone = outcome["results"], "would be freed" if outcome["dry_run"] else "freed"
    numbers = {user["run"]: number for number, user in enumerate(outcome["runs"], 1)}
    print_table(
        ("result", "size", "state", "used by"),
        (
            [
                row["name"],
                decimal(row["bytes"]),
                gone if row["freed"] else "damaged" if row["damaged"] else row["state"],
                ", ".join(map(str, sorted(numbers[run] for run in row["runs"]))) or None,
            ]
            for row in results
        ),
    )
    for user in outcome["runs"]:
        print(f"{numbers[user['run']]}: {user['run']} ({user['state']})")
    for name, size in outcome["caches"].items():
        print(f"{name}/ takes {decimal(size)}")
    if outcome["others"]:
        print(f"Not raycap's, and left alone: {sample(outcome['others'])}")
    print(f"{len(results):,} results in {outcome['store']}: {decimal(outcome['bytes'])}.")
    if free:
        count = sum(row["freed"] for row in results)
        print(f"{gone.capitalize()}: {count:,} results, {decimal(outcome['freed_bytes'])}.")
    _show_what_stays(outcome, free)
    damaged = [f"{row['name']}/{name}" for row in results for name in row["damaged"]]
    if damaged:
        advice = "" if outcome["dry_run"] else " Run their jobs again to compute them."
        print(f"Damaged or missing: {sample(damaged)}.{advice}")
    elif verify:
        print("No file is damaged.")


def _show_what_stays(outcome: dict[str, Any], free: bool) -> None:
    left = [row for row in outcome["results"] if not row["freed"]]
    if outcome["copied_bytes"]:
        print(f"Of that, {decimal(outcome['copied_bytes'])} moved into the results that had borrowed it.")
    unused = [row for row in left if not row["runs"] and row["state"] in ("stored", "damaged")]
    if not free and (rows := [row for row in unused if not row["model"]]):
        print(f"--free would remove {len(rows):,}: {decimal(sum(row['bytes'] for row in rows))}.")
    if rows := [row for row in unused if row["model"]]:
        size = decimal(sum(row["bytes"] for row in rows))
        print(f"Models that no known run uses: {len(rows):,}, {size}. Only --free --models removes them.")
    for run in (user["run"] for user in outcome["runs"] if user["state"] == "gone"):
        if any(run in row["runs"] for row in left):
            print(f"{run} may only have been moved, so it keeps its models until --free --forget {run}.")
    if outcome["postponed"]:
        print("A job is running. Give --free again after it, to remove the rest of any removed image.")
    for failure in outcome["failures"]:
        print(failure)
