"""`raycap cluster`."""

import sys
from contextlib import suppress
from typing import Annotated

import typer

from raycap.cli.shared.options_and_output import Json, print_json, reported
from raycap.errors import RaycapError


def cluster(
    workers: Annotated[int, typer.Option(min=0, help="Worker nodes.")] = 2,
    cpus: Annotated[int, typer.Option(min=1, help="CPUs of each worker node.")] = 1,
    head_cpus: Annotated[int, typer.Option(min=0, help="CPUs that the head offers to steps.")] = 0,
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The Jobs API's port. By default, a free one.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Start a head and worker nodes on this machine's loopback, to try `submit` on. Ctrl-C ends them."""
    from raycap.engine.cluster.local_cluster import local_cluster

    with reported(as_json), local_cluster(workers, cpus, head_cpus, port=port) as started:
        # The folder is private to the user, and goes with the cluster.
        token = started.folder / "token"
        token.touch(0o600)
        token.write_text(started.env["RAY_AUTH_TOKEN"])
        if as_json:
            print_json({"url": started.url, "address": started.address, "token_file": str(token)})
        else:
            print(f"export RAY_API_SERVER_ADDRESS={started.url} RAY_AUTH_TOKEN_PATH={token}")
        sys.stdout.flush()
        print(
            f"A head and {workers} worker node{'s' * (workers != 1)} are running. Set the variables above in "
            "another terminal, and use `raycap submit` there. Ctrl-C ends the cluster.",
            file=sys.stderr,
        )
        with suppress(KeyboardInterrupt):
            assert started.head is not None
            started.head.process.wait()
            raise RaycapError("The head node has ended.")
