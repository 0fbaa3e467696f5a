"""`raycap.load`."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from itertools import islice
from threading import Lock
from typing import Any

from raycap.api.predict import pinned_job, record_of
from raycap.corpus.corpus import named_labels
from raycap.corpus.images.basics import Unreadable
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.files import Place
from raycap.job.predictions import Recorder
from raycap.pipeline.in_memory import InMemory
from raycap.pipeline.pictures import Packer
from raycap.predicting.given_images import Content, Given, content_of, is_one_image
from raycap.records import Record
from raycap.steps.core.contract import Node
from raycap.store.folder import Folder


def load(run: Place, *, device: str = "auto", threads: int | None = None) -> "Predictor":
    """Keep the submitted steps of a finished run, or of an export, in this process's memory."""
    return Predictor(run, device, threads)


class Predictor:
    """Threads may share one. Their calls then take turns."""

    def __init__(self, run: Place, device: str = "auto", threads: int | None = None) -> None:
        if threads is not None and threads < 1:
            raise InputError(f"threads must be at least 1, not {threads}.")
        record = record_of(folder := Folder(run))
        job, graph = pinned_job(folder, record, device)
        cpus, gpu = threads or _threads(), job.device == "cuda" or (job.device == "auto" and _has_gpu())

        def placement(node: Node) -> Placement:
            work, asked = node.step.needs() or ("tasks", None)
            return Placement(1, cpus, float(gpu and work != "tasks" and not (asked and asked.gpus == 0)))

        names = record.get("names", {})
        self._models = InMemory(list(graph.submitted.values()), placement, named_labels(names))
        self._recorder = Recorder(graph, names, lambda node: self._models.pipeline.stages[node].facts)
        self._packers = {
            is_study: {node: Packer(feed, is_study) for node, feed in self._models.pipeline.feeds.items()}
            for is_study in (False, True)
        }
        self._of_studies = "study_depth" in record
        self._at_once, self._turn, self._pool = job.shard_size, Lock(), ThreadPoolExecutor(cpus)

    def predict(self, images: Iterable[Given], *, keep_going: bool = False) -> list[Record]:
        """A record for each path, bytes, PIL image or array, in their order. A list of them is one study.

        An unreadable image is an error. With `keep_going`, its record says why instead.
        """
        if is_one_image(images):
            raise InputError("predict takes a list of images. For a single one, write predict([image]).")
        records: list[Record] = []
        remaining = iter(images)
        while batch := list(islice(remaining, self._at_once)):
            for image, record in zip(batch, self.records_of(list(map(content_of, batch))), strict=True):
                if record.error and not keep_going:
                    name = (
                        image
                        if isinstance(image, str | os.PathLike)
                        else f"The image at index {len(records)}"
                    )
                    raise InputError(f"{name} cannot be read: {record.error}.")
                records.append(record)
        return records

    def records_of(self, contents: Sequence[Content]) -> list[Record]:
        if self._of_studies:
            contents = [content._replace(file=content.files) for content in contents]
        each: Any = self._pool.map if len(contents) > 1 else map
        decoded = list(each(self._decoded, contents))
        records = {
            place: Record(contents[place].id, error=reason)
            for place, reason in enumerate(decoded)
            if isinstance(reason, str)
        }
        sound = [place for place in range(len(contents)) if place not in records]
        # A study's row has another shape than a single image's.
        singles = [place for place in sound if isinstance(contents[place].file, bytes)]
        for is_study, alike in enumerate((singles, [place for place in sound if place not in singles])):
            if alike:
                images = [(contents[place].id, decoded[place]) for place in alike]
                records.update(zip(alike, self._records(images, bool(is_study)), strict=True))
        return [records[place] for place in range(len(contents))]

    def _records(self, images: Sequence[tuple[str, dict[Node, Any]]], is_study: bool) -> Iterator[Record]:
        ids, nodes = [key for key, _ in images], self._recorder.nodes
        pictures = {
            node: packer.packed(ids, [each[node] for _, each in images])
            for node, packer in self._packers[is_study].items()
        }
        with self._turn:
            lot = self._models.lot(pictures, nodes)
        for row, key in enumerate(ids):
            failures = [f"{step} failed: {why[key]}" for step, why in lot.failed.items() if key in why]
            yield self._recorder.record(
                key, {node: lot.rows[node.name].values[row] for node in nodes}, failures
            )

    def _decoded(self, content: Content) -> dict[Node, Any] | str:
        """The pixels for each decoding step, or why there are none."""
        packers = self._packers[not isinstance(content.file, bytes)]
        try:
            return content.error or {
                node: each.decoded(content.files, bytes) for node, each in packers.items()
            }
        except Unreadable as reason:
            return str(reason)


def _threads() -> int:
    """As many as torch takes, without importing it for a model that does not need it."""
    if torch := sys.modules.get("torch"):
        return int(torch.get_num_threads())
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return int(asked) if asked.isdigit() and int(asked) else os.cpu_count() or 1


def _has_gpu() -> bool:
    if not glob("/dev/nvidia*"):
        return False
    import torch

    return torch.cuda.is_available()
