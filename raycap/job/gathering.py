"""Reads the submitted steps' stored rows, in pieces side by side, into submissions and predictions.parquet.

The work for each image is done in the pieces, so the driver only joins Arrow's columns.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from raycap.corpus.columnar.arrays import positions, taken, texts, to_bytes
from raycap.corpus.corpus import Corpus
from raycap.corpus.layouts.studies.flat_exports import BY_HEADERS, study_uids
from raycap.corpus.submissions import header_of, lines_of
from raycap.corpus.tables.labels import Task
from raycap.errors import RaycapError, sample
from raycap.job.graph import Graph
from raycap.job.predictions import CUT, NO_CAPTION, Recorder
from raycap.job.rejects import rejects_of
from raycap.pieces import Each, pieces_of
from raycap.records import Record
from raycap.steps.core.contract import Node

_IMAGES_IN_A_PIECE = 8192
_TEXTS, _NUMBERS = pa.list_(pa.string()), pa.list_(pa.float32())
_COLUMNS = {
    "ID": pa.string(),
    "caption": pa.string(),
    "candidates": _TEXTS,
    "scores": _NUMBERS,
    "concepts": _TEXTS,
    "names": _TEXTS,
    "probabilities": _NUMBERS,
    "error": pa.string(),
    "unfamiliar": pa.bool_(),
}


class _Piece(NamedTuple):
    records: pa.RecordBatch
    lines: dict[Task, tuple[pa.Array, pa.Array]]
    """The IDs, and their lines in the submission."""
    uncaptioned: list[str]
    cut: list[str]
    unfamiliar: list[str]


class Gathered:
    def __init__(
        self, graph: Graph, corpus: Corpus, split: str, each: Each, all_probabilities: bool = False
    ) -> None:
        self.graph, self.corpus, self.split = graph, corpus, split
        recorder = Recorder(graph, corpus.names, lambda node: node.rows[split].facts, all_probabilities)
        self.labels = recorder.labels
        self.rejects = self._rejects(recorder.nodes)
        shards = recorder.nodes[0].shard_counts[split]
        size = max(1, shards * _IMAGES_IN_A_PIECE // len(corpus.splits[split].ids))
        self.pieces: list[_Piece] = list(
            each([partial(_piece, recorder, split, part) for part in pieces_of(shards, size)])
        )
        self.uncaptioned = [key for piece in self.pieces for key in piece.uncaptioned]
        self.cut = [key for piece in self.pieces for key in piece.cut]
        self.unfamiliar = [key for piece in self.pieces for key in piece.unfamiliar]

    def submission(self, task: Task) -> bytes:
        node, order = self.graph.submitted[task], self.corpus.splits[self.split].submission_order(task)
        rejects = self._rejects([node])
        parts = [piece.lines[task] for piece in self.pieces]
        parts.append((texts(rejects), texts(lines_of(task, dict.fromkeys(rejects).items()))))
        ids, lines = (pa.concat_arrays(column) for column in zip(*parts, strict=True))
        if len(lost := np.flatnonzero((rows := positions(order.array, ids)) < 0)):
            store = node.rows[self.split].parent.address
            raise RaycapError(
                f"{len(lost):,} images have no row in '{node.name}', and were not rejected: "
                f"{sample(order.at(lost))}. Run `raycap store {store} --verify`, and then this command again."
            )
        content, offsets = to_bytes(taken(lines, rows))
        return header_of(task, bool(self.corpus.named_labels)).encode() + content[: offsets[-1]].tobytes()

    def predictions(self) -> bytes:
        """Unreadable images come last."""
        from pyarrow import parquet

        unread = [Record(key, error=reason) for key, reason in self.rejects.items()]
        last = [_batch(unread, self.labels)] * bool(unread)
        table = pa.Table.from_batches([*(piece.records for piece in self.pieces), *last])
        if self.corpus.study_depth == BY_HEADERS:
            uids = study_uids(self.corpus, self.split, table["ID"].to_pylist())
            table = table.append_column("study_uid", pa.array(uids, pa.string()))
        parquet.write_table(table, sink := pa.BufferOutputStream())
        return bytes(sink.getvalue())

    def _rejects(self, nodes: Sequence[Node]) -> dict[str, str]:
        lineage = dict.fromkeys(each for node in nodes for each in node.lineage())
        return {key: reason for (split, key), reason in rejects_of(lineage).items() if split == self.split}


def _piece(recorder: Recorder, split: str, shards: range) -> _Piece:
    """It holds one shard's scores at a time."""
    records: list[Record] = []
    probabilities = [np.empty((0, len(recorder.labels)), np.float32)]
    submitted: dict[Node, dict[str, Any]] = {
        node: {} for node in (recorder.captions, recorder.concepts) if node
    }
    for number in shards:
        rows: Mapping[Node, dict[str, Any]] = {
            node: dict(zip(*node.shard(split, number).read(), strict=True)) for node in recorder.nodes
        }
        first, *others = rows.values()
        keys = [key for key in first if all(key in each for each in others)]
        if recorder.labels and keys:
            scores = [np.stack([rows[node][key] for key in keys]) for node in recorder.scores]
            probabilities.append(recorder.all_probabilities(scores))
        records += (recorder.record(key, {node: each[key] for node, each in rows.items()}) for key in keys)
        for node, own in submitted.items():
            own |= rows[node]
    return _Piece(
        _batch(records, recorder.labels, np.concatenate(probabilities)),
        {node.task: (texts(own), texts(lines_of(node.task, own.items()))) for node, own in submitted.items()},
        [record.id for record in records if NO_CAPTION in record.warnings],
        [record.id for record in records if CUT in record.warnings],
        [record.id for record in records if record.unfamiliar],
    )


def table_of(records: Sequence[Record], recorder: Recorder) -> pa.Table:
    """Of a loaded run's records, in their order."""
    if recorder.embedded:
        kinds = {"ID": pa.string(), "embedding": _NUMBERS, "error": pa.string()}
        rows = [dict(zip(kinds, (each.id, each.embedding, each.error), strict=True)) for each in records]
        return pa.Table.from_pylist(rows, pa.schema(kinds))
    labels, failed = recorder.labels, np.array([record.error is not None for record in records], bool)
    read, unread = ([records[row] for row in np.flatnonzero(own).tolist()] for own in (~failed, failed))
    probabilities = np.array([list(record.probabilities.values()) for record in read], np.float32)
    parts = _batch(read, labels, probabilities.reshape(len(read), len(labels))), _batch(unread, labels)
    return pa.Table.from_batches(parts).take(np.argsort(np.argsort(failed, kind="stable")))


def _batch(
    records: Sequence[Record], labels: Sequence[str], probabilities: np.ndarray | None = None
) -> pa.RecordBatch:
    """With `labels`, there is one more column, which has a field for each of them."""
    batch = pa.RecordBatch.from_pylist(list(map(_row, records)), pa.schema(_COLUMNS))
    if not labels:
        return batch
    if probabilities is None:
        column = pa.nulls(len(records), pa.struct(dict.fromkeys(labels, pa.float32())))
    else:
        column = pa.StructArray.from_arrays(list(np.ascontiguousarray(probabilities.T)), labels)
    return batch.append_column("all_probabilities", column)


def _row(record: Record) -> dict[str, Any]:
    return {
        "ID": record.id,
        "caption": record.caption,
        "candidates": record.candidates,
        "scores": [each.score for each in record.candidates],
        "concepts": record.concepts,
        "names": [each.name for each in record.concepts],
        "probabilities": [each.probability for each in record.concepts],
        "error": record.error,
        "unfamiliar": record.unfamiliar,
    }
