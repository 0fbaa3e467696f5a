"""`raycap status`."""

from typing import Annotated

import typer

from raycap.cli.shared.cluster_options import Url, Wait, print_fields, show_outcome
from raycap.cli.shared.options_and_output import Json, print_json, print_table, reported
from raycap.cli.shared.run_tables import show_best


def status(
    job: Annotated[str | None, typer.Argument(metavar="[ID]", help="By default, all of raycap's.")] = None,
    address: Url = None,
    wait: Wait = False,
    as_json: Json = False,
) -> None:
    """Show a submitted job, with a sweep's best trials so far, or list the jobs."""
    from raycap.progress import duration
    from raycap.submitting.follow import status as job_status

    with reported(as_json):
        found = job_status(job, address=address, wait=wait)
    if wait:
        show_outcome(found, as_json)
    elif as_json:
        print_json(found)
    elif job is not None:
        print_fields(found | {"outcome": None, "sweep": None})
        if search := found.get("sweep"):
            print(f"trials: {search['finished']:,} of {search['trials']:,} finished")
            show_best(search)
    elif found["jobs"]:
        columns = ("id", "command", "status", "started", "out")
        rows = ([*(each[name] for name in columns), duration(each["seconds"] or 0)] for each in found["jobs"])
        print_table((*columns, "time"), rows)
    else:
        print(f"The cluster at {found['address']} has no jobs of raycap's.")
