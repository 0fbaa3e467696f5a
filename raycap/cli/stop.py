"""`raycap stop`."""

from raycap.cli.shared.cluster_options import JobId, Url
from raycap.cli.shared.options_and_output import Json, print_json, reported


def stop(job: JobId, address: Url = None, as_json: Json = False) -> None:
    """Stop a submitted job. Its finished work is kept, and submitting it again resumes it."""
    from raycap.submitting.follow import stop as job_stop

    with reported(as_json):
        state = job_stop(job, address=address)
    if as_json:
        print_json(state)
    else:
        print(f"Stopped {job}." if state["stopped"] else f"{job} had ended already: {state['status']}.")
