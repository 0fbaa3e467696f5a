"""A finished run, as its folder records it. Reading it needs neither its models nor Ray."""

import math
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from raycap.corpus.corpus import Corpus
from raycap.errors import InputError
from raycap.job.evidence.patients import SIZES, Digests, digests_in, read_patients
from raycap.job.graph import Graph, build_graph
from raycap.job.outputs import METRICS
from raycap.job.own_code import recorded_job
from raycap.job.run_record import BY_PATIENT, EVALUATED
from raycap.job.workspace import corpus_of, store_of
from raycap.progress import Progress
from raycap.steps.core.contract import Node
from raycap.store.folder import Folder
from raycap.store.results import Result


@dataclass(frozen=True)
class Finished:
    out: Folder
    corpus: Corpus
    graph: Graph
    """Its nodes have only the results that are still stored."""
    shard_size: int

    def rows(self, node: Node, split: str, ids: Collection[str]) -> dict[str, list[str]]:
        """A few images' rows of text, from only the shards that hold them."""
        if split not in node.rows:
            return {}
        wanted, shards = set(ids), node.shards(split)
        order = self.corpus.splits[split].ids
        numbers = {place // self.shard_size for place, key in enumerate(order) if key in wanted}
        return {
            key: row
            for number in sorted(numbers)
            for key, row in zip(*shards[number].read(), strict=True)
            if key in wanted
        }


def open_finished(out: Folder, record: Mapping[str, Any], corpus: Corpus) -> Finished:
    """`record` is run.json, or evaluation.json, whose fits are in the store of the run that it applies."""
    job = recorded_job(record)
    graph, store = build_graph(job, checked=False), store_of(out, record["job"])
    fits = store.address
    if about := record.get(EVALUATED):
        graph, fits = graph.only(record["steps"]), about["store"]

    def stored(name: str | None, place: str = store.address) -> Result | None:
        return result if name and (result := Result(f"{place}/{name}")).is_stored else None

    for name, node in graph.nodes.items():
        pinned = record["steps"].get(name, {})
        node.fitted = stored(pinned.get("fit"), fits)
        for split, key in pinned.get("rows", {}).items():
            if result := stored(key):
                node.rows[split] = result
                node.shard_counts[split] = math.ceil(len(corpus.split(split).ids) / job.shard_size)
    return Finished(out, corpus, graph, job.shard_size)


def recorded_patients(run: Folder, record: Mapping[str, Any], splits: Collection[str]) -> Digests | None:
    """A run from before patients.parquet has them from its corpus. None if that cannot be opened."""
    if run.exists(METRICS) and SIZES in run.read_record(METRICS):
        return read_patients(run, splits)
    with suppress(InputError):
        return digests_in(corpus_of(recorded_job(record), Progress(False), BY_PATIENT in record), splits)
    return None
