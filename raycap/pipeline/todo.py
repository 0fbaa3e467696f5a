"""The shards that a pipeline has yet to work through."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from raycap.corpus.corpus import Corpus, Split
from raycap.corpus.extra.study_text import text_for, text_of
from raycap.corpus.splits import subset
from raycap.corpus.volumes import unit_of
from raycap.pipeline.batching import inputs_of
from raycap.pipeline.lots import Files, Work
from raycap.pipeline.stages import Pipeline
from raycap.steps.core.contract import Node
from raycap.store.shards import Rows


@dataclass
class Todo:
    """It cuts out each shard's own files only when a worker gets to it."""

    works: list[Work]
    starts: list[int]
    """Each shard's first row in its split."""
    splits: Mapping[str, Split]
    """Empty if no file is read, no patient and no text."""
    with_patients: bool = False

    def __len__(self) -> int:
        return len(self.works)

    def __iter__(self) -> Iterator[Work]:
        for work, start in zip(self.works, self.starts, strict=True):
            if (split := self.splits.get(work.split)) is None:
                yield work
            else:
                stop = start + work.images
                own = (
                    Rows(split.ids[start:stop], split.patients_in(start, stop))
                    if self.with_patients
                    else None
                )
                ids = split.ids[start:stop] if split.text else []
                text = Rows(ids, [text_for(split.text, key) for key in ids]) if ids else None
                yield work._replace(files=Files.of(split, np.arange(start, stop)), patients=own, text=text)

    def part(self, start: int, stop: int) -> "Todo":
        """Some shards with only their own files, to send to a worker."""
        works, starts = self.works[start:stop], []
        rows: dict[str, list[np.ndarray]] = {work.split: [] for work in works}
        counts = dict.fromkeys(rows, 0)
        for work, first in zip(works, self.starts[start:stop], strict=True):
            starts.append(counts[work.split])
            counts[work.split] += work.images
            rows[work.split].append(np.arange(first, first + work.images))
        splits = {name: subset(self.splits[name], np.concatenate(rows[name])) for name in rows if self.splits}
        return Todo(works, starts, splits, self.with_patients)


def missing_shards(
    pipeline: Pipeline, due: Mapping[Node, Sequence[str]], corpus: Corpus, shard_size: int
) -> Todo:
    """`due` has each feed and stage with the splits whose rows it is to make, or to pass on."""
    todo, bare = Todo([], [], {}, pipeline.reads_patients), {}
    for name in dict.fromkeys(name for names in due.values() for name in names):
        nodes = [node for node in (*pipeline.feeds, *pipeline.stages) if name in due[node]]
        kept = {node for node in nodes if (node, name) in pipeline.kept}
        unrecorded = [each for each in nodes if each in pipeline.feeds and each not in kept]
        unrecorded = [each for each in unrecorded if not each.rows[name].is_stored]
        stored, split = {node: node.rows[name].names() for node in nodes}, corpus.splits[name]
        for number, start in enumerate(range(0, len(split.ids), shard_size)):
            unnoted = [
                each.name for each in unrecorded if each.shard(name, number).rejects_name not in stored[each]
            ]
            wanted, computed = {*unnoted, *(each.name for each in kept)}, list[str]()
            for node in reversed(nodes):
                is_absent = node.name in unnoted or node.shard(name, number).name not in stored[node]
                if node.name in wanted and is_absent:
                    computed.insert(0, node.name)
                    wanted.update(inputs_of(pipeline.stages[node]) if node in pipeline.stages else ())
            if computed:
                images = min(shard_size, len(split.ids) - start)
                unit = unit_of(corpus, name) if pipeline.feeds else "image"
                todo.works.append(Work(name, number, images, tuple(computed), tuple(unnoted), unit=unit))
                todo.starts.append(start)
        bare[name] = Split(
            split.ids, split.files, views=split.views, text=text_of(corpus, name, pipeline.reads_text)
        )
        bare[name].patients = split.patients if todo.with_patients else None
    todo.splits = bare if pipeline.reads_files or todo.with_patients or pipeline.reads_text else {}
    return todo
