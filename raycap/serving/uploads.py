"""Reads a request's image files into memory, and never onto a disk."""

import asyncio
from collections.abc import AsyncGenerator

from fastapi import HTTPException, Request
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from raycap.predicting.given_images import Content, content_of, id_of
from raycap.serving.limits import Limits

UPLOAD_SECONDS = 120


def announced_bytes(request: Request, limits: Limits) -> int:
    """A request that does not say its size counts as the largest."""
    if (size := int(request.headers.get("content-length", limits.upload_bytes))) > limits.upload_bytes:
        raise _too_large(limits)
    return size


async def uploads_of(request: Request, limits: Limits) -> list[Content]:
    """The files of a form, under any field, or else the body itself."""
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            if request.headers.get("content-type", "").lower().startswith("multipart/"):
                return await _files(request, limits)
            return [content_of(b"".join([chunk async for chunk in _body(request, limits)]))]
    except TimeoutError:
        raise HTTPException(408, f"The upload took over {UPLOAD_SECONDS} seconds.") from None
    except ClientDisconnect:
        raise HTTPException(400, "The upload was cut off.") from None


async def _body(request: Request, limits: Limits) -> AsyncGenerator[bytes, None]:
    size = 0
    async for chunk in request.stream():
        if (size := size + len(chunk)) > limits.upload_bytes:
            raise _too_large(limits)
        yield chunk


async def _files(request: Request, limits: Limits) -> list[Content]:
    parser = MultiPartParser(request.headers, _body(request, limits), max_files=limits.queue)
    parser.spool_max_size = limits.upload_bytes
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:
        raise HTTPException(400, f"The form cannot be read: {error}") from None
    files = [each for _, each in form.multi_items() if isinstance(each, UploadFile)]
    if not files:
        raise HTTPException(400, "The form holds no file. With curl, send one as -F images=@scan.png.")
    contents = [(id_of(each.filename or ""), await each.read()) for each in files]
    return [Content(key, file) if key else content_of(file) for key, file in contents]


def _too_large(limits: Limits) -> HTTPException:
    return HTTPException(413, f"A request may have at most {limits.max_upload_mb:g} MiB.")
