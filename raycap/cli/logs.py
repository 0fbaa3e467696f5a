"""`raycap logs`."""

from functools import partial
from typing import Annotated

import typer

from raycap.cli.shared.cluster_options import JobId, Url
from raycap.cli.shared.options_and_output import Json, print_json, reported
from raycap.errors import RaycapError


def logs(
    job: JobId,
    address: Url = None,
    follow: Annotated[bool, typer.Option("--follow", help="Go on until the job ends.")] = False,
    as_json: Json = False,
) -> None:
    """Print a submitted job's log."""
    from raycap.submitting.follow import logs as job_logs

    parts: list[str] = []
    write = parts.append if as_json else partial(print, end="", flush=True)
    with reported(as_json):
        try:
            state = job_logs(job, write, address=address, follow=follow)
        except KeyboardInterrupt:
            raise RaycapError("Interrupted. The job is not stopped.") from None
    if as_json:
        print_json(state | {"log": "".join(parts)})
