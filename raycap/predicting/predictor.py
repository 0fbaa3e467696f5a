"""`raycap.load`."""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from glob import glob
from itertools import islice, repeat
from typing import Any, get_args

import pyarrow as pa

from raycap.api.predict import pinned_job, record_of
from raycap.corpus.corpus import named_labels
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import is_volume
from raycap.corpus.images.views import Unit
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.files import Place
from raycap.job.flagging import add_flag
from raycap.job.gathering import table_of
from raycap.job.predictions import Recorder
from raycap.pipeline.in_memory import InMemory
from raycap.pipeline.lots import Lot
from raycap.pipeline.pictures import Packer
from raycap.predicting.given_images import Content, Given, content_of, is_one_image
from raycap.predicting.given_text import with_text
from raycap.records import Record
from raycap.steps.core.contract import Node
from raycap.store.folder import Folder
from raycap.turns import Turns


def load(
    run: Place, *, device: str = "auto", threads: int | None = None, all_probabilities: bool = False
) -> "Predictor":
    """Keep the submitted steps of a finished run, or of an export, in this process's memory.

    With `all_probabilities`, a record has every label's probability even if the model has over 100 labels.
    """
    return Predictor(run, device, threads, all_probabilities)


class Predictor:
    """Threads may share one. Their calls then take turns."""

    def __init__(
        self,
        run: Place,
        device: str = "auto",
        threads: int | None = None,
        all_probabilities: bool = False,
        *,
        gpu_share: float = 1.0,
        decodes_on_gpu: bool = False,
        turns: Turns | None = None,
    ) -> None:
        """With a server's `turns`, a call joins the decoding of earlier ones, if the captioner can."""
        if threads is not None and threads < 1:
            raise InputError(f"threads must be at least 1, not {threads}.")
        record = record_of(folder := Folder(run))
        job, graph = pinned_job(folder, record, device)
        cpus, gpu = threads or _threads(), job.device == "cuda" or (job.device == "auto" and _has_gpu())

        def placement(node: Node) -> Placement:
            work, asked = node.step.needs() or ("tasks", None)
            on_gpu = gpu and work != "tasks" and not (asked and asked.gpus == 0)
            return Placement(1, cpus, gpu_share if on_gpu else 0.0)

        names = record.get("names", {})
        wanted = [*graph.outputs, *add_flag(graph, record)]
        self._models = InMemory(wanted, placement, named_labels(names), decodes_on_gpu, turns)
        stages = self._models.pipeline.stages
        self._recorder = Recorder(graph, names, lambda node: stages[node].facts, all_probabilities)
        self._of_studies = "study_depth" in record
        self._at_once, self._turns, self._pool = job.shard_size, turns or Turns(), ThreadPoolExecutor(cpus)
        self._ahead = ThreadPoolExecutor(1)

    @property
    def placeholders(self) -> list[str]:
        """Those of the run's prompts, for which `predict` needs each image's `text`."""
        return self._models.pipeline.reads_text

    def predict(
        self,
        images: Iterable[Given],
        *,
        text: Sequence[Mapping[str, Any]] | None = None,
        keep_going: bool = False,
    ) -> list[Record]:
        """A record for each path, bytes, PIL image or array, in their order. A list of them is one study.

        `text` has a dict for each, such as {"Indication": "Cough"}, which fills the prompt's placeholders.
        An unreadable image is an error. With `keep_going`, its record says why instead.
        """
        if is_one_image(images):
            raise InputError("predict takes a list of images. For a single one, write predict([image]).")
        if text is not None and (isinstance(text, str | Mapping) or len(images := list(images)) != len(text)):
            raise InputError("`text` is a list with one dict for each image.")
        records: list[Record] = []
        remaining, texts = iter(images), repeat({}) if text is None else iter(text)
        while batch := list(islice(remaining, self._at_once)):
            contents = [with_text(content_of(image), next(texts), self.placeholders) for image in batch]
            for image, record in zip(batch, self.records_of(contents), strict=True):
                if record.error and not keep_going:
                    name = (
                        image
                        if isinstance(image, str | os.PathLike)
                        else f"The image at index {len(records)}"
                    )
                    raise InputError(f"{name} cannot be read: {record.error}.")
                records.append(record)
        return records

    def records_of(self, contents: Iterable[Content]) -> list[Record]:
        """While the models work on one shard's worth of images, the next is read and decoded."""
        records, places = dict[int, Record](), dict[Lot, list[int]]()
        numbered = enumerate(contents)

        def next_lots() -> list[Lot] | None:
            part = dict(islice(numbered, self._at_once))
            return self._lots(part, records, places) if part else None

        def in_turn(ready: list[Lot] | None) -> Iterator[Lot]:
            while ready is not None:
                coming = self._ahead.submit(next_lots)
                yield from ready
                ready = coming.result()

        first = next_lots()
        with self._turns.taken():
            for lot in self._models.computed(in_turn(first), self._recorder.nodes):
                records.update(zip(places.pop(lot), self._records(lot), strict=True))
        return [records[place] for place in range(len(records))]

    def table_of(self, contents: Iterable[Content]) -> pa.Table:
        """The same, as the columns of predictions.parquet or embeddings.parquet."""
        return table_of(self.records_of(contents), self._recorder)

    def _lots(
        self, part: Mapping[int, Content], records: dict[int, Record], places: dict[Lot, list[int]]
    ) -> list[Lot]:
        """One for each unit. Adds the unreadable images to `records`, and each lot's images to `places`."""
        if self._of_studies:
            part = {place: content._replace(file=content.files) for place, content in part.items()}
        packers = {unit: self._models.packers(unit) for unit in get_args(Unit)}
        each: Any = self._pool.map if len(part) > 1 else map
        units, lots = defaultdict[Unit, dict[int, dict[Node, Any]]](dict), []
        for place, decoded in zip(part, each(partial(_decoded, packers), part.values()), strict=True):
            if isinstance(decoded, str):
                records[place] = Record(part[place].id, error=decoded)
            else:
                units[decoded[0]][place] = decoded[1]
        for unit, images in units.items():
            contents = [part[place] for place in images]
            pictures = {
                node: packer.packed([own.id for own in contents], [own[node] for own in images.values()])
                for node, packer in packers[unit].items()
            }
            patients = [content.patient for content in contents if self._models.pipeline.reads_patients]
            lots.append(
                lot := self._models.lot(pictures, unit, patients, [own.text or {} for own in contents])
            )
            places[lot] = list(images)
        return lots

    def _records(self, lot: Lot) -> Iterator[Record]:
        nodes = self._recorder.nodes
        if labels := self._recorder.labels:
            scores = [lot.rows[node.name].values for node in self._recorder.scores]
            probabilities = self._recorder.all_probabilities(scores).tolist()
        for row, key in enumerate(lot.rows[nodes[0].name].ids):
            failures = [f"{step} failed: {why[key]}" for step, why in lot.failed.items() if key in why]
            record = self._recorder.record(
                key, {node: lot.rows[node.name].values[row] for node in nodes}, failures
            )
            if labels:
                record.probabilities.update(zip(labels, probabilities[row], strict=True))
            yield record


def _decoded(
    packers: Mapping[Unit, Mapping[Node, Packer]], content: Content
) -> tuple[Unit, dict[Node, Any]] | str:
    """What it is and its pixels for each decoding step, or why there are none."""
    if content.error:
        return content.error
    try:
        unit: Unit = "study"
        if isinstance(content.file, bytes):
            unit = "volume" if is_volume(content.file) else "image"
        return unit, {node: each.decoded(content.files, bytes) for node, each in packers[unit].items()}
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
