"""Gathers the images of concurrent requests into batches, so that a call to a replica is paid for once."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from raycap.engine.replicas import ReplicaDied
from raycap.predicting.given_images import Content
from raycap.records import Record

Predict = Callable[[list[Content]], Awaitable[list[Record]]]

_GATHER_SECONDS = 0.005
# An image that kills every replica that it reaches must be given up.
_TRIES_ALONE = 3


class Failed(Exception):
    """The model failed on this image, also when it had no other."""


class _Waiting(NamedTuple):
    content: Content
    answer: "asyncio.Future[Record]"


def _bytes_of(batch: Sequence[_Waiting]) -> int:
    return sum(len(file) for each in batch for file in each.content.files)


class Batcher:
    def __init__(self, predict: Predict, size: int, most_bytes: int, replicas: int) -> None:
        """`most_bytes` keeps a batch within Ray's shared memory, which would otherwise spill to a disk."""
        self.predict, self.size, self.most_bytes = predict, size, most_bytes
        self._queue: asyncio.Queue[_Waiting] = asyncio.Queue()
        self._gathering, self._answered = asyncio.Lock(), asyncio.Event()
        self._free_images, self._free_bytes = size * replicas, most_bytes * replicas

    async def records_of(self, contents: Sequence[Content]) -> list[Record | BaseException]:
        waiting = [_Waiting(content, asyncio.get_running_loop().create_future()) for content in contents]
        for each in waiting:
            self._queue.put_nowait(each)
        return await asyncio.gather(*(each.answer for each in waiting), return_exceptions=True)

    async def feed(self) -> None:
        """Keeps one call to a replica under way, for good. All calls hold one batch for each replica."""
        while True:
            batch = await self._batch()
            held = min(_bytes_of(batch), self.most_bytes)
            self._free_images, self._free_bytes = self._free_images - len(batch), self._free_bytes - held
            await self._answer(batch)
            self._free_images, self._free_bytes = self._free_images + len(batch), self._free_bytes + held
            self._answered.set()

    async def _batch(self) -> list[_Waiting]:
        async with self._gathering:
            while min(self._free_images, self._free_bytes) <= 0:
                self._answered.clear()
                await self._answered.wait()
            batch = [await self._queue.get()]
            if self._queue.qsize() < self.size - 1:
                await asyncio.sleep(_GATHER_SECONDS)
            more = min(self._queue.qsize(), self.size - 1, self._free_images - 1)
            return batch + [self._queue.get_nowait() for _ in range(more)]

    async def _answer(self, batch: list[_Waiting], tries: int = _TRIES_ALONE) -> None:
        """A batch that fails is halved until the image at fault is alone."""
        if len(batch) > 1 and _bytes_of(batch) > self.most_bytes:
            await self._in_halves(batch)
            return
        try:
            records = await self.predict([each.content for each in batch])
        except Exception as error:
            if len(batch) > 1:
                await self._in_halves(batch)
            elif isinstance(error, ReplicaDied) and tries > 1:
                await self._answer(batch, tries - 1)
            elif not batch[0].answer.done():
                reason = "it ended the model's process" if isinstance(error, ReplicaDied) else str(error)
                batch[0].answer.set_exception(Failed(reason))
            return
        for each, record in zip(batch, records, strict=True):
            if not each.answer.done():
                each.answer.set_result(record)

    async def _in_halves(self, batch: list[_Waiting]) -> None:
        await self._answer(batch[: len(batch) // 2])
        await self._answer(batch[len(batch) // 2 :])
