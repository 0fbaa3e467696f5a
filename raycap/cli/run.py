"""`raycap run`."""

import raycap
from raycap.cli.shared.options_and_output import Address, Data, DryRun, JobFile, Json, Out, Set, Store
from raycap.cli.shared.run_tables import run_and_show


def run(
    job: JobFile,
    data: Data = None,
    out: Out = None,
    store: Store = None,
    assignments: Set = None,
    address: Address = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Run a job, or resume it: whatever is stored already is not computed again."""
    run_and_show(
        raycap.run,
        job,
        assignments,
        as_json,
        data=data,
        out=out,
        store=store,
        address=address,
        dry_run=dry_run,
    )
