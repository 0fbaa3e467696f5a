"""Saves and restores a training's state. No worker holds more than its own share, or waits for storage.

A save is a set of pieces under a name of its own. It counts once the first worker has written `CHECKPOINT`,
which lists them, so a crash at any moment leaves the save before it whole.
"""

import json
import re
import secrets
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from threading import Event
from typing import Any

import torch
from safetensors.torch import load, load_file, save
from torch import Tensor, distributed

from raycap.errors import RaycapError
from raycap.training import pieces
from raycap.training.curves import events_since
from raycap.training.history import History
from raycap.training.pieces import Span
from raycap.training.settings import CHECKPOINT, HISTORY, PIECES, WEIGHTS, Training
from raycap.training.workspace import Workspace
from raycap.training.zero import MASTER, MOMENTS, Sharded

_INDEX = "pieces/index"
_FIGURES = "history/figures/"
_START = "history/start_loss"
_LONGEST_POLL_SECONDS = 2.0
_LAST_CHANCE_SECONDS = 20


@dataclass(frozen=True)
class Save:
    name: str
    spans: list[list[list[Any]]]
    """For each worker and each of its pieces. The weights and both moments are cut alike."""

    def pieces(self, kind: str) -> dict[str, list[Span]]:
        return {
            _piece(self.name, kind, rank, number): [Span(*span) for span in spans]
            for rank, own in enumerate(self.spans)
            for number, spans in enumerate(own)
        }

    @property
    def buffers(self) -> str:
        return f"{self.name}-buffers.safetensors"

    def files(self, *kinds: str) -> set[str]:
        return {self.buffers, *(name for kind in kinds for name in self.pieces(kind))}


def _piece(save_name: str, kind: str, rank: int, number: int) -> str:
    return f"{save_name}-{kind}-{rank}-{number}.safetensors"


class Checkpoints:
    """Reads the stored losses, if there are any, into `history`. All workers call each method alike."""

    def __init__(self, workspace: Workspace, sharded: Sharded, history: History, settings: Training) -> None:
        self.workspace, self.sharded, self.history, self.settings = workspace, sharded, history, settings
        self.rank, self.world = distributed.get_rank(), distributed.get_world_size()
        self.kinds = tuple(dict.fromkeys([MASTER, sharded.kept_kind, *MOMENTS]))
        self.latest: Save | None = None
        self.kept: Save | None = None
        """The save that holds the kept epoch's weights, unless `WEIGHTS` does already."""
        self._whole: dict[str, Tensor] = {}
        """A checkpoint in one file, as earlier releases wrote it, mapped from disk."""
        if workspace.exists(CHECKPOINT):
            self._open()
        self._saved_steps = len(history.losses)
        # An attempt that crashed may have left pieces of the same step, cut for other workers.
        distributed.broadcast(attempt := torch.tensor(secrets.randbits(32), device=sharded.device.where), 0)
        self._attempt = f"{attempt.item():08x}"
        self._writer, self._given_up = ThreadPoolExecutor(1), Event()
        self._writing: Future[None] | None = None

    def _open(self) -> None:
        with self.workspace.local_file(CHECKPOINT) as path:
            saved = load_file(path)
        self.history.losses = saved["history/losses"].tolist()
        self.history.valid_losses = saved["history/valid_losses"].tolist()
        self.history.start_loss = saved[_START].item() if _START in saved else None
        self.history.figures = {
            name.removeprefix(_FIGURES): each.tolist()
            for name, each in saved.items()
            if name.startswith(_FIGURES)
        }
        if _INDEX not in saved:
            self._whole = saved
            return
        index = json.loads(saved[_INDEX].numpy().tobytes())
        self.latest, self.kept = (index[key] and Save(**index[key]) for key in ("latest", "kept"))

    def restore(self, idle_step: Callable[[], object]) -> None:
        """`idle_step` is a step at rate zero. It brings the restored fp32 weights into the model, and makes
        the optimizer allocate its moments."""
        self._restore(MASTER)
        idle_step()
        for kind in self.kinds[1:]:
            self._restore(kind)
        buffers = load(self.workspace.read(self.latest.buffers)) if self.latest else self._whole
        self.sharded.restore(buffers, len(self.history.losses))
        self._whole = {}

    def _restore(self, kind: str) -> None:
        prefix = "" if kind == MASTER else f"{kind}/"
        stored = self.latest.pieces(kind) if self.latest else {}
        names = {span.name for spans in stored.values() for span in spans}
        for name in self.sharded.trainable:
            if self.sharded.shapes[name].numel() and name not in names and prefix + name not in self._whole:
                raise RaycapError(f"The checkpoint does not belong to this model: it has no {name}.")
        if self.latest:
            pieces.fill(self.sharded.fragments(kind), self.workspace, stored)
        else:
            self.sharded.overwrite(
                kind, {name: self._whole[prefix + name] for name in self.sharded.trainable}
            )

    def save(self, keep: bool) -> None:
        """Returns once the state is copied. With `keep`, these weights are the result unless later ones are.

        Every worker must have come back from `wait` first.
        """
        history = History(**asdict(self.history))
        name = f"checkpoint-{len(history.losses)}-{self._attempt}"
        # Before the first step and after the last, only the weights that are kept will be read again.
        goes_on = history.losses and not history.is_over(self.settings)
        kinds = self.kinds if goes_on else (self.sharded.kept_kind,) * keep
        state = {kind: self.sharded.fragments(kind) for kind in kinds}
        own = pieces.cut(state[kinds[0]]) if state else []
        files = {
            _piece(name, kind, self.rank, number): (fragments, spans)
            for kind, fragments in state.items()
            for number, spans in enumerate(own)
        }
        snapshot, buffers = pieces.Snapshot(self.workspace, files, self.world), self.sharded.buffers()
        first, self._saved_steps = self._saved_steps, len(history.losses)

        def write() -> None:
            snapshot.store()
            if self.rank > 0:
                self.workspace.write(f"{name}-{self.rank}.json", json.dumps(own).encode())
                return
            made = Save(name, [own, *(self._spans_of(name, rank) for rank in range(1, self.world))])
            self.workspace.write(made.buffers, save(buffers))
            events = events_since(first, history, self.settings)
            self.workspace.write(f"curves/events.out.tfevents.{first:010d}", events)
            self._commit(history, made, made if keep else self.kept)

        self._writing = self._writer.submit(write)

    def _spans_of(self, name: str, rank: int) -> Any:
        """A worker lists its pieces once they are all stored. A collective here would cross training's."""
        pause = 0.002
        while not self.workspace.exists(f"{name}-{rank}.json"):
            if self._given_up.wait(pause := min(1.5 * pause, _LONGEST_POLL_SECONDS)):
                raise InterruptedError("Training ended before every worker had stored its pieces.")
        return json.loads(self.workspace.read(f"{name}-{rank}.json"))

    def _commit(self, history: History, latest: Save | None, kept: Save | None) -> None:
        curves = {"history/losses": history.losses, "history/valid_losses": history.valid_losses}
        curves |= {_FIGURES + name: values for name, values in history.figures.items()}
        curves |= {} if history.start_loss is None else {_START: [history.start_loss]}
        tensors = {name: torch.tensor(values, dtype=torch.float64) for name, values in curves.items()}
        index = json.dumps({"latest": latest and vars(latest), "kept": kept and vars(kept)})
        tensors[_INDEX] = torch.frombuffer(bytearray(index.encode()), dtype=torch.uint8)
        self.workspace.write(CHECKPOINT, save(tensors))
        self.latest, self.kept = latest, kept
        needed = latest.files(*self.kinds) if latest else set()
        needed |= kept.files(self.sharded.kept_kind) if kept else set()
        stale = [name for name in self.workspace.names() - needed if re.fullmatch(PIECES, name)]
        pieces.in_lanes(self.workspace.remove, stale)

    def check(self) -> None:
        """Raises what went wrong in the background."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        if self._writing:
            self._writing.result()

    def close(self) -> None:
        """After a failure, the save that is on its way gets a little time to arrive."""
        wait([self._writing] if self._writing else [], _LAST_CHANCE_SECONDS)
        self._given_up.set()
        self._writer.shutdown(wait=False)

    def finish(self) -> None:
        """Leave the kept weights in one file, and the losses. No other worker waits for the first here."""
        self.wait()
        if self.rank > 0:
            return
        if self.kept:
            buffers = self.workspace.read(self.kept.buffers)
            kept = self.kept.pieces(self.sharded.kept_kind)
            pieces.join(self.workspace, WEIGHTS, kept, self.sharded.shapes, buffers)
        self.workspace.write(HISTORY, json.dumps(asdict(self.history)).encode())
        self._commit(self.history, None, None)
