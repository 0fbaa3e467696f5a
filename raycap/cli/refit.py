"""`raycap refit`."""

from typing import Annotated

import typer

import raycap
from raycap.cli.shared.options_and_output import Address, Data, DryRun, Json, Set, Store, print_json, reported
from raycap.cli.shared.run_tables import run_and_show


def refit(
    run: Annotated[str, typer.Argument(help="The folder of a finished run or sweep.")],
    out: Annotated[str | None, typer.Option(help="The new run's folder. By default, RUN-final.")] = None,
    data: Data = None,
    store: Store = None,
    assignments: Set = None,
    address: Address = None,
    dry_run: DryRun = False,
    print_job: Annotated[bool, typer.Option("--print-job", help="Print the job file, and stop.")] = False,
    as_json: Json = False,
) -> None:
    """Train again on train and valid, with a finished run's settings, epochs and thresholds."""
    if not print_job:
        options = {"out": out, "data": data, "store": store, "address": address, "dry_run": dry_run}
        run_and_show(raycap.refit, run, assignments, as_json, **options)
        return
    from raycap.api.refit import final_job
    from raycap.job.spec.files import job_text, parse_assignments
    from raycap.job.workspace import job_document

    with reported(as_json):
        job = job_document(final_job(run), data, parse_assignments(assignments or ()), store)
    if as_json:
        print_json(job)
    else:
        print(job_text(job).decode(), end="")
