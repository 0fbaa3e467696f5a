"""`raycap stop`."""

from raycap.cli.common import Json, print_json, reported
from raycap.cli.remote import JobId, Url


def stop(job: JobId, address: Url = None, as_json: Json = False) -> None:
    """Stop a submitted job. Its finished work is kept, and submitting it again resumes it."""
    from raycap.job import submitted

    with reported(as_json):
        state = submitted.stop(job, address=address)
    if as_json:
        print_json(state)
    else:
        print(f"Stopped {job}." if state["stopped"] else f"{job} had ended already: {state['status']}.")
