"""Reads a request's image files into memory, and never onto a disk."""

import asyncio
from collections.abc import AsyncGenerator
from typing import NamedTuple

from fastapi import HTTPException, Request
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from raycap.predicting.given_images import Content, content_of, id_of
from raycap.serving.limits import Limits
from raycap.serving.memory import Full, Memory, Share

UPLOAD_SECONDS = 120
_HOW = "With curl, send one as -F images=@scan.png."


class Upload(NamedTuple):
    contents: list[Content]
    options: list[tuple[str, str]]
    """The form's parts that are text."""


class _FormParser(MultiPartParser):
    """Starlette's takes a form that stops early for a whole one, less the file that it stopped in."""

    is_whole = False

    def on_end(self) -> None:
        self.is_whole = True


def announced_bytes(request: Request, limits: Limits) -> int:
    if (size := int(request.headers.get("content-length", 0))) > limits.upload_bytes:
        raise _too_large(limits)
    return size


async def uploads_of(request: Request, limits: Limits, memory: Memory, share: Share) -> Upload:
    """The files of a form, under any field, or else the body itself."""

    async def body() -> AsyncGenerator[bytes, None]:
        async for chunk in request.stream():
            if share.held + len(chunk) > limits.upload_bytes:
                raise _too_large(limits)
            memory.take(share, len(chunk))
            yield chunk
        share.stop = None

    def stop() -> None:
        if not deadline.expired():
            deadline.reschedule(0)

    try:
        async with asyncio.timeout(UPLOAD_SECONDS) as deadline:
            share.stop = stop
            if request.headers.get("content-type", "").lower().startswith("multipart/"):
                return await _files(_FormParser(request.headers, body(), max_files=limits.queue), limits)
            return Upload([content_of(b"".join([chunk async for chunk in body()]))], [])
    except TimeoutError:
        if share.is_dropped:
            raise Full from None
        raise HTTPException(408, f"The upload took over {UPLOAD_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise HTTPException(400, "The upload was cut off.") from None
    finally:
        share.stop = None


async def _files(parser: _FormParser, limits: Limits) -> Upload:
    parser.spool_max_size = limits.upload_bytes
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"The form cannot be read: {error}") from None
    if not parser.is_whole:
        raise HTTPException(400, "The form is cut off: it ends before its last boundary.")
    files = [each for _, each in form.multi_items() if isinstance(each, UploadFile)]
    if not files:
        raise HTTPException(400, f"The form holds no file. {_HOW}")
    _require_no_lost_field(form)
    contents = [(id_of(each.filename or ""), await each.read()) for each in files]
    of_files = _fields_of_files(form)
    return Upload(
        [Content(key, file) if key else content_of(file) for key, file in contents],
        [(name, each) for name, each in form.multi_items() if isinstance(each, str) and name not in of_files],
    )


def _fields_of_files(form: FormData) -> set[str]:
    return {"images", *(name for name, each in form.multi_items() if isinstance(each, UploadFile))}


def _require_no_lost_field(form: FormData) -> None:
    """Refuses text that was meant to be a file or the study."""
    of_files = _fields_of_files(form)
    for name, text in ((name, each) for name, each in form.multi_items() if each and isinstance(each, str)):
        if name == "study":
            raise HTTPException(400, "The study goes in the address, as in /predict?study=ID.")
        if name in of_files or "\0" in text:
            raise HTTPException(
                400, f"A part '{name}' of the form has no file name, so it is no file. {_HOW}"
            )


def _too_large(limits: Limits) -> HTTPException:
    return HTTPException(413, f"A request may have at most {limits.max_upload_mb:g} MiB.")
