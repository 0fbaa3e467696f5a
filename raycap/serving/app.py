"""The HTTP routes."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel

import raycap
from raycap.predicting.given_images import study_of
from raycap.records import Record
from raycap.serving.batcher import Batcher, Predict
from raycap.serving.limits import Limits
from raycap.serving.memory import Full, Memory
from raycap.serving.options import require_known, with_options
from raycap.serving.uploads import announced_bytes, uploads_of

_FILE = {"type": "string", "format": "binary"}
_REFUSALS: dict[int | str, dict[str, Any]] = {
    400: {"description": "The form is broken or cut off, or an option is unknown."},
    401: {"description": "The token is missing or wrong."},
    413: {"description": "The request is too large."},
    422: {
        "description": "An image cannot be read, a study has several patients, or a placeholder has no text."
    },
    503: {"description": "The queue is full. Try again."},
}


class Candidate(BaseModel):
    text: str
    score: float | None


class Concept(BaseModel):
    cui: str
    name: str | None
    probability: float | None


class Prediction(BaseModel):
    id: str
    caption: str | None
    candidates: list[Candidate]
    concepts: list[Concept]
    probabilities: dict[str, float]
    unfamiliar: bool | None
    warnings: list[str]


class Answer(BaseModel):
    predictions: list[Prediction]


class Health(BaseModel):
    status: str
    replicas: int
    queued: int


class _Room:
    """Counts the images that have arrived and are not answered. All requests run on one thread."""

    def __init__(self, most: int) -> None:
        self.most, self.taken = most, 0

    def require(self, count: int) -> None:
        if self.taken + count > self.most:
            raise Full

    @contextmanager
    def taking(self, count: int) -> Iterator[None]:
        self.require(count)
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count


def _bodies(placeholders: Sequence[str]) -> dict[str, Any]:
    parts = {
        "images": {"type": "array", "items": _FILE},
        **{name: {"type": "string"} for name in placeholders},
    }
    form = {"type": "object", "properties": parts}
    return {"multipart/form-data": {"schema": form}, "application/octet-stream": {"schema": _FILE}}


def web_app(
    predict: Predict,
    running: Callable[[], int],
    limits: Limits,
    host: str,
    token: str | None,
    placeholders: Sequence[str] = (),
    calls_at_once: int = 1,
) -> FastAPI:
    """`running` counts the replicas that are up. `placeholders` are those of the run's prompts.

    `calls_at_once` is above 1 for a replica that admits a call while it decodes others.
    """
    batcher = Batcher(predict, limits.batch_size, limits.upload_bytes, limits.replicas)
    room, memory = _Room(limits.queue), Memory(limits.queue_bytes)

    @asynccontextmanager
    async def feeding(app: FastAPI) -> AsyncIterator[None]:
        feeders = [asyncio.create_task(batcher.feed()) for _ in range(limits.replicas * calls_at_once)]
        yield
        for each in feeders:
            each.cancel()

    async def authorised(given: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> None:
        if not secrets.compare_digest(given.credentials.encode(), str(token).encode()):
            raise HTTPException(401, "The token is wrong.", {"WWW-Authenticate": "Bearer"})

    # FastAPI's own page would have the browser fetch its scripts from the internet.
    app: FastAPI = FastAPIOffline(
        title="raycap",
        version=raycap.__version__,
        description="Tags and captions radiology images. A research tool, not a medical device.",
        redoc_url=None,
        lifespan=feeding,
    )
    if not token:
        # Else any web page could read the answers, by giving its own name the loopback address.
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=["localhost", "127.0.0.1", host])

    @app.post(
        "/predict",
        response_model=Answer,
        responses=_REFUSALS,
        dependencies=[Depends(authorised)] if token else [],
        openapi_extra={"requestBody": {"required": True, "content": _bodies(placeholders)}},
    )
    async def predict_images(request: Request, study: str | None = None) -> dict[str, Any]:
        """A prediction for each image file, in their order. With `study`, one for them all, with that ID."""
        require_known(in_address := request.query_params.multi_items(), placeholders)
        try:
            with memory.share(announced_bytes(request, limits)) as share:
                room.require(1)
                contents, in_form = await uploads_of(request, limits, memory, share)
                require_known(in_form, placeholders)
                contents = contents if study is None else [study_of(contents, study)]
                contents = with_options(contents, [*in_address, *in_form], placeholders)
                with room.taking(len(contents)):
                    answers = await batcher.records_of(contents)
        except Full:
            raise HTTPException(503, "The queue is full. Try again.", {"Retry-After": "1"}) from None
        records = []
        for content, answer in zip(contents, answers, strict=True):
            if not isinstance(answer, Record):
                raise HTTPException(500, f"The model failed on {content.id}: {answer}")
            records.append(answer)
        if unreadable := [f"{each.id} cannot be read: {each.error}." for each in records if each.error]:
            raise HTTPException(422, " ".join(unreadable))
        return {"predictions": [each.as_dict() for each in records]}

    @app.get("/health", responses={503: {"description": "No replica is up."}})
    def health(response: Response) -> Health:
        """How many replicas are up, and how many images are in the queue."""
        replicas = running()
        response.status_code = 200 if replicas else 503
        return Health(status="ok" if replicas else "restarting", replicas=replicas, queued=room.taken)

    return app
