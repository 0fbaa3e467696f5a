"""`raycap.serve`."""

import ipaddress
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Thread
from typing import Any

from pydantic import ValidationError

from raycap.api.predict import pinned_job, record_of
from raycap.engine.replicas import Replicas, replicated
from raycap.engine.resources import Placement
from raycap.errors import InputError, RaycapError
from raycap.extras import needing
from raycap.files import Place
from raycap.pipeline.in_memory import text_needed
from raycap.predicting.given_images import Content
from raycap.predicting.predictor import Predictor
from raycap.progress import Progress
from raycap.records import Record
from raycap.serving.limits import Limits
from raycap.store.folder import Folder
from raycap.turns import Turns

TOKEN = "RAYCAP_TOKEN"
_DRAIN_SECONDS = 30

Answers = list[Record] | str
"""What a replica returns. A failure is its message, because Serve would log an exception."""


def serve(
    run: Place,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    replicas: int = 1,
    batch_size: int = 32,
    queue: int = 256,
    max_upload_mb: float = 64,
    address: str | None = None,
    device: str = "auto",
    all_probabilities: bool = False,
    progress: bool = True,
) -> None:
    """Answer `POST /predict` until Ctrl-C. If RAYCAP_TOKEN is set, a request must carry it."""
    try:
        limits = Limits(replicas=replicas, batch_size=batch_size, queue=queue, max_upload_mb=max_upload_mb)
    except ValidationError as error:
        raise InputError(f"{error.errors()[0]['loc'][0]}: {error.errors()[0]['msg']}.") from None
    shown = Progress(progress)
    with (
        suppress(KeyboardInterrupt),
        served(run, limits, host, port, address, device, all_probabilities) as url,
    ):
        shown.say(f"Serving {run} at {url}/predict. {url}/docs describes it. Ctrl-C stops it.")
        Event().wait()


@contextmanager
def served(
    run: Place,
    limits: Limits,
    host: str = "127.0.0.1",
    port: int = 0,
    address: str | None = None,
    device: str = "auto",
    all_probabilities: bool = False,
) -> Iterator[str]:
    """Yields the server's URL, once it answers."""
    token = os.environ.get(TOKEN) or None
    if not token and not _is_loopback(host):
        raise InputError(
            f"Other machines can reach {host or 'this host'}, so serving there needs a token. Set {TOKEN}."
        )
    with needing("serve", "raycap serve"):
        from raycap.serving.app import web_app
    job, graph = pinned_job(folder := Folder(run), record_of(folder), device)
    placeholders = text_needed(graph.outputs)
    load, name = (
        partial(_loaded, folder.address, all_probabilities, limits.batch_size),
        f"[{host}]" if ":" in host else host,
    )
    with (
        _bound(host, port) as listener,
        TemporaryDirectory() as scratch,
        replicated(load, limits.replicas, job.device, address, Path(scratch, "ray.log")) as copies,
        answering(
            web_app(
                partial(_asked, copies),
                copies.running,
                limits,
                name,
                token,
                placeholders,
                copies.calls_at_once,
            ),
            listener,
        ),
    ):
        yield f"http://{name}:{listener.getsockname()[1]}"


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _bound(host: str, port: int) -> socket.socket:
    """Early, so that a port in use is told before any model loads. A request meanwhile waits."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}") from None


@contextmanager
def answering(app: Any, listener: socket.socket) -> Iterator[None]:
    """Requests that are under way at the end are still answered."""
    import uvicorn

    config = uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=_DRAIN_SECONDS)
    server = uvicorn.Server(config)
    (thread := Thread(target=server.run, args=([listener],), daemon=True)).start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def _loaded(
    run: str, all_probabilities: bool, slots: int, placement: Placement
) -> tuple[Callable[[list[Content]], Answers], bool]:
    device, turns = "cuda" if placement.gpus else "cpu", Turns(slots)
    predictor = Predictor(run, device, placement.threads, all_probabilities, turns=turns)

    def answer(contents: list[Content]) -> Answers:
        try:
            return predictor.records_of(contents)
        except Exception as error:
            return str(error) if isinstance(error, RaycapError) else f"{type(error).__name__}: {error}"

    return answer, turns.may_overlap


async def _asked(copies: Replicas, contents: list[Content]) -> list[Record]:
    answers: Answers = await copies.call(contents)
    if isinstance(answers, str):
        raise RaycapError(answers)
    return answers
