"""Sharded tensors as small files. Each worker writes what it holds, and reads what it is to hold."""

import json
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from tempfile import TemporaryFile, gettempdir
from typing import IO, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from raycap.training.workspace import Workspace

T = TypeVar("T")

PIECE_VALUES = 2**23
"""32 MiB of fp32."""
LANES = 4
"""How many pieces a worker moves at once."""
_FP32_BYTES = 4
_WORKERS_ON_A_DISK = 8


class Fragment(NamedTuple):
    """The part of a flattened fp32 tensor that this worker holds. `values` is a view of the state itself."""

    start: int
    values: Tensor


class Span(NamedTuple):
    """A run of one flattened tensor. A piece is the values of its spans, one after another."""

    name: str
    start: int
    size: int


Fragments = Mapping[str, Fragment]
Pieces = Mapping[str, Sequence[Span]]
"""By the names of their files."""


def cut(fragments: Fragments) -> list[list[Span]]:
    pieces: list[list[Span]] = []
    room = 0
    for name, (start, values) in fragments.items():
        end = start + len(values)
        while start < end:
            if not room:
                pieces.append([])
                room = PIECE_VALUES
            size = min(room, end - start)
            pieces[-1].append(Span(name, start, size))
            start, room = start + size, room - size
    return pieces


def in_lanes(work: Callable[[T], None], items: Iterable[T]) -> None:
    with ThreadPoolExecutor(LANES) as pool:
        list(pool.map(work, items))


def header(tensors: Mapping[str, tuple[str, Sequence[int], int]]) -> bytes:
    """What a safetensors file starts with, from each tensor's type, shape and bytes, in the file's order."""
    entries, at = {}, 0
    for name, (dtype, shape, size) in tensors.items():
        entries[name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [at, at + size]}
        at += size
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


class Snapshot:
    """A copy of a worker's pieces on its own disk, which can be stored while the state changes.

    The files have no names, so a killed worker leaves none. Where the disk lacks room, the pieces are
    stored at once instead.
    """

    def __init__(
        self, workspace: Workspace, pieces: Mapping[str, tuple[Fragments, Sequence[Span]]], workers: int
    ) -> None:
        self.workspace, self.pieces = workspace, pieces
        self.sizes = {name: sum(span.size for span in spans) for name, (_, spans) in pieces.items()}
        needed = _FP32_BYTES * sum(self.sizes.values()) * min(workers, _WORKERS_ON_A_DISK)
        has_room = shutil.disk_usage(gettempdir()).free > 1.25 * needed
        self.files = ExitStack()
        self.lanes = [
            (names, self.files.enter_context(TemporaryFile()) if has_room else None)  # noqa: SIM115
            for lane in range(LANES)
            if (names := list(pieces)[lane::LANES])
        ]
        on_gpu = any(part.values.is_cuda for held, _ in pieces.values() for part in held.values())
        # Pinned on this thread, whose device is the worker's own GPU.
        stages = [torch.empty(max(self.sizes.values()), pin_memory=on_gpu) for _ in self.lanes]
        in_lanes(lambda lane: self._copy(*self.lanes[lane], stages[lane]), range(len(stages)))

    def _header(self, name: str) -> bytes:
        return header({"values": ("F32", [self.sizes[name]], _FP32_BYTES * self.sizes[name])})

    def _copy(self, names: list[str], file: IO[bytes] | None, stage: Tensor) -> None:
        for name in names:
            (fragments, spans), at = self.pieces[name], 0
            for span in spans:
                first, values = fragments[span.name]
                stage[at : at + span.size].copy_(values.narrow(0, span.start - first, span.size))
                at += span.size
            parts = self._header(name), stage[:at].numpy().data
            if file is None:
                self.workspace.write(name, b"".join(parts))
            else:
                file.writelines(parts)

    def store(self) -> None:
        """It does not touch the state or the GPU, so any thread may call it."""

        def drain(lane: tuple[list[str], IO[bytes] | None]) -> None:
            names, file = lane
            if file is not None:
                file.seek(0)
                for name in names:
                    size = len(self._header(name)) + _FP32_BYTES * self.sizes[name]
                    self.workspace.write(name, file.read(size))

        with self.files:
            in_lanes(drain, self.lanes)


def spans_of(workspace: Workspace, name: str, spans: Sequence[Span]) -> Iterator[tuple[Span, np.ndarray]]:
    """Read one piece."""
    content = workspace.read(name)
    values = np.frombuffer(content, "<f4", offset=8 + int.from_bytes(content[:8], "little"))
    for span in spans:
        yield span, values[: span.size]
        values = values[span.size :]


def fill(fragments: Fragments, workspace: Workspace, pieces: Pieces) -> None:
    """Overwrite the fragments from the pieces that overlap them, however those were cut."""

    def overlap(span: Span) -> range:
        if span.name not in fragments:
            return range(0)
        start, values = fragments[span.name]
        return range(max(start, span.start), min(start + len(values), span.start + span.size))

    def take(name: str) -> None:
        for span, stored in spans_of(workspace, name, pieces[name]):
            if shared := overlap(span):
                start, values = fragments[span.name]
                part = torch.tensor(stored[shared.start - span.start : shared.stop - span.start])
                values.narrow(0, shared.start - start, len(shared)).copy_(part)

    in_lanes(take, [name for name, spans in pieces.items() if any(map(overlap, spans))])


def join(
    workspace: Workspace, target: str, pieces: Pieces, shapes: Mapping[str, Sequence[int]], others: bytes
) -> None:
    """Write the pieces as whole tensors, in one safetensors file with the tensors of `others`."""
    length = 8 + int.from_bytes(others[:8], "little")
    listed = json.loads(others[8:length])
    listed.pop("__metadata__", None)
    # The others go first, since their types may be wider than fp32.
    tensors = {
        name: (each["dtype"], each["shape"], each["data_offsets"][1] - each["data_offsets"][0])
        for name, each in sorted(listed.items(), key=lambda item: item[1]["data_offsets"])
    }
    places, at = {}, len(others) - length
    for name, shape in shapes.items():
        places[name], tensors[name] = at, ("F32", shape, _FP32_BYTES * math.prod(shape))
        at += tensors[name][2]
    with workspace.writing(target, header(tensors)) as file, ThreadPoolExecutor(LANES) as pool:
        first, names = file.tell(), list(pieces)
        file.write(others[length:])
        for group in (names[start : start + LANES] for start in range(0, len(names), LANES)):
            for piece in pool.map(lambda name: list(spans_of(workspace, name, pieces[name])), group):
                for span, values in piece:
                    file.seek(first + places[span.name] + _FP32_BYTES * span.start)
                    file.write(values.data)
