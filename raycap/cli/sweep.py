"""`raycap sweep`."""

import gc

import raycap
from raycap.cli.shared.options_and_output import Address, Data, DryRun, JobFile, Json, Out, Set, Store
from raycap.cli.shared.run_tables import run_and_show


def sweep(
    job: JobFile,
    data: Data = None,
    out: Out = None,
    store: Store = None,
    assignments: Set = None,
    address: Address = None,
    dry_run: DryRun = False,
    as_json: Json = False,
) -> None:
    """Search the job's `sweep` block with Ray Tune, and run the winner."""
    # The trials stay in memory to the end, and each full collection of garbage walks them all.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    run_and_show(
        raycap.sweep,
        job,
        assignments,
        as_json,
        data=data,
        out=out,
        store=store,
        address=address,
        dry_run=dry_run,
    )
