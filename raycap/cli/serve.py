"""`raycap serve`."""

from contextlib import suppress
from typing import Annotated

import typer

import raycap
from raycap.cli.shared.options_and_output import Address, AllProbabilities, reported, sigterm_interrupts


def serve(
    run: Annotated[str, typer.Argument(help="The folder of a finished run, or of an export.")],
    host: Annotated[
        str, typer.Option(help="Where to listen. Beyond loopback, set RAYCAP_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free port.")] = 8000,
    replicas: Annotated[int, typer.Option(help="How many copies of the model run.")] = 1,
    batch_size: Annotated[int, typer.Option(help="The most images that a replica takes at once.")] = 32,
    queue: Annotated[int, typer.Option(help="The most images in the server. More get a 503.")] = 256,
    max_upload_mb: Annotated[float, typer.Option(help="The largest request, in MiB.")] = 64,
    address: Address = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    all_probabilities: AllProbabilities = False,
) -> None:
    """Answer HTTP requests with a finished run's concepts and captions, on Ray Serve."""
    # For a server, being told to stop is no failure.
    with reported(False), suppress(KeyboardInterrupt), sigterm_interrupts():
        raycap.serve(
            run,
            host=host,
            port=port,
            replicas=replicas,
            batch_size=batch_size,
            queue=queue,
            max_upload_mb=max_upload_mb,
            address=address,
            device=device,
            all_probabilities=all_probabilities,
        )
