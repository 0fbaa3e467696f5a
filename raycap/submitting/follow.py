"""Follows, lists and stops the jobs that a cluster has been sent."""

import re
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from time import monotonic, sleep, time
from typing import Any

from raycap.engine.cluster.jobs_api import ENDED, JobsApi, Unreachable
from raycap.errors import InputError, RaycapError
from raycap.progress import Progress
from raycap.submitting.package import split_log

FIRST_POLL_SECONDS, LAST_POLL_SECONDS = 0.25, 5.0
PATIENCE_SECONDS = 120.0
# Ray colours what it passes on from its processes, and puts the time and a source file before its own lines.
_RAYS_LINE = re.compile(
    r"^(\x1b\[|\[?\d{4}-\d\d-\d\d [\d:,]+\s[^\n]{0,40}? \w+\.(py|cc):\d+|Running entrypoint for job ).*\n?",
    re.MULTILINE,
)


def showing(progress: Progress) -> Callable[[str], None]:
    """Passes on a job's progress without Ray's own lines, which `raycap logs` still has."""
    return lambda text: progress.write(_RAYS_LINE.sub("", text))


class Watch:
    """Polls a job, and hands `write` what is new in its log. It outlasts a short loss of the connection."""

    def __init__(self, api: JobsApi, job: str, write: Callable[[str], object]) -> None:
        self.api, self.id, self.write = api, job, write
        self.state: dict[str, Any] = {}
        self.events: dict[str, Any] = {}
        self._written = 0

    @property
    def has_ended(self) -> bool:
        return self.state.get("status") in ENDED

    def until(self, event: str | None = None) -> Any:
        """The event's value, or None if the job ends without it."""
        began = answered = monotonic()
        while True:
            try:
                self.poll()
                answered = monotonic()
            except Unreachable as error:
                if monotonic() - answered >= PATIENCE_SECONDS:
                    raise RaycapError(f"{error}\n{self._how_to_return()}") from error
            if event in self.events or self.has_ended:
                return self.events.get(event or "")
            sleep(min(LAST_POLL_SECONDS, max(FIRST_POLL_SECONDS, (monotonic() - began) / 30)))

    def poll(self) -> None:
        # The state comes first, so that the log of a job that has ended is whole.
        state = _state(self.api, self.api.job(self.id))
        text, events = split_log(self.api.log(self.id))
        self.state, self.events = state, self.events | events
        if not self.has_ended:
            text = text[: text.rfind("\n") + 1]
        if len(text) > self._written:
            self.write(text[self._written :])
            self._written = len(text)

    def outcome(self) -> dict[str, Any]:
        """Waits for the end. Gives what the command returned, or raises what it raised."""
        try:
            if not self.has_ended:
                self.until()
        except KeyboardInterrupt:
            raise RaycapError(f"Interrupted. {self._how_to_return()}") from None
        if "outcome" in self.events or self.state["status"] == "SUCCEEDED":
            return {**self.state, **self.events.get("outcome", {})}
        if self.state["status"] == "STOPPED":
            raise RaycapError(f"The job {self.id} was stopped. Submit it again to resume.")
        failure = InputError if self.state["exit_status"] == 2 else RaycapError
        raise failure(f"{self.events.get('error') or self.state['message']}\nThe job was {self.id}.")

    def _how_to_return(self) -> str:
        return (
            f"The job is not stopped. `raycap status {self.id} --wait` follows it, and `raycap stop` ends it."
        )


def _state(api: JobsApi, job: Mapping[str, Any]) -> dict[str, Any]:
    """Never the job's environment, in which another submitter may have put secrets."""
    about, began = job.get("metadata") or {}, job.get("start_time")
    ended = job.get("end_time") or 1000 * time()
    return {
        "id": job.get("submission_id") or job.get("job_id"),
        "address": api.url,
        "command": about.get("command"),
        "out": about.get("out") or None,
        "status": job["status"],
        "exit_status": job.get("driver_exit_code"),
        # Ray appends the log's end to the message.
        "message": (job.get("message") or "").partition(", last available logs")[0],
        "started": began and datetime.fromtimestamp(began // 1000, UTC).isoformat(),
        "seconds": began and max(0, round((ended - began) / 1000)),
    }


def status(
    job: str | None = None, *, address: str | None = None, wait: bool = False, progress: bool = True
) -> dict[str, Any]:
    """One job, with its `outcome` or `error` once it has one, or else all of raycap's under `jobs`.

    A sweep has its best trials so far under `sweep`. With `wait` it returns what `submit` does with `wait`.
    """
    if job is None and wait:
        raise InputError("--wait needs a job's ID.")
    api = JobsApi(address)
    if job is None:
        ours = [
            each
            for each in api.jobs()
            if each.get("submission_id") and "raycap" in (each.get("metadata") or {})
        ]
        ours.sort(key=lambda each: each.get("start_time") or 0, reverse=True)
        return {"address": api.url, "jobs": [_state(api, each) for each in ours]}
    watch = Watch(api, job, showing(Progress(progress and wait)))
    if wait:
        return watch.outcome()
    watch.poll()
    trials = {"sweep": watch.events["sweep"]} if "sweep" in watch.events else {}
    return watch.state | {kind: watch.events.get(kind) for kind in ("outcome", "error")} | trials


def logs(
    job: str, write: Callable[[str], object], *, address: str | None = None, follow: bool = False
) -> dict[str, Any]:
    """Hands `write` the log so far, or with `follow` until the job ends. Returns the job's state."""
    watch = Watch(JobsApi(address), job, write)
    watch.poll()
    if follow and not watch.has_ended:
        watch.until()
    if "error" in watch.events:
        write(f"Error: {watch.events['error']}\n")
    return watch.state


def stop(job: str, *, address: str | None = None) -> dict[str, Any]:
    """Returns once the job has ended. `stopped` is false if it had ended before."""
    api = JobsApi(address)
    stopped, watch = api.stop(job), Watch(api, job, lambda text: None)
    watch.until()
    return watch.state | {"stopped": stopped and watch.state["status"] == "STOPPED"}
