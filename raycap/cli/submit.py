"""`raycap submit`."""

import sys
from typing import Annotated

import typer

import raycap
from raycap.cli.shared.cluster_options import Url, Wait, show_outcome
from raycap.cli.shared.options_and_output import Data, DryRun, Json, Out, Set, Store, print_json, reported
from raycap.errors import InputError


def submit(
    job: Annotated[
        str,
        typer.Argument(
            metavar="JOB", help="A job file, a bundled job's or a benchmark's name, or a finished run."
        ),
    ],
    address: Url = None,
    data: Data = None,
    out: Out = None,
    store: Store = None,
    assignments: Set = None,
    secrets: Annotated[
        list[str] | None,
        typer.Option("--secret", metavar="NAME", help="Give the job this variable, without storing it."),
    ] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Search the job's `sweep` block.")] = False,
    bench: Annotated[bool, typer.Option("--bench", help="Time the job, as `raycap bench` does.")] = False,
    benchmark: Annotated[bool, typer.Option("--benchmark", help="Run `python -m benchmarks JOB`.")] = False,
    images: Annotated[
        list[str] | None,
        typer.Option("--predict", metavar="IMAGES", help="Apply the finished run JOB to these images."),
    ] = None,
    wait: Wait = False,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Send a job and this raycap to a Ray cluster. The corpus is not sent."""
    from raycap.job.spec.files import parse_assignments

    with reported(as_json):
        asked = {"sweep": sweep, "bench": bench, "benchmark": benchmark, "predict": images}
        chosen = [name for name, given in asked.items() if given]
        if len(chosen) > 1:
            raise InputError(f"Give --{chosen[0]} or --{chosen[1]}, not both.")
        outcome = raycap.submit(
            job,
            address=address,
            command=chosen[0] if chosen else "run",
            data=data,
            images=images,
            out=out,
            store=store,
            overrides=parse_assignments(assignments or ()),
            secrets=secrets or (),
            dry_run=dry_run,
            wait=wait,
        )
    if wait or dry_run:
        show_outcome(outcome, as_json)
    elif as_json:
        print_json(outcome)
    else:
        print(f"Submitted. `raycap status {outcome['id']} --wait` follows the job.", file=sys.stderr)
        print(outcome["id"])
