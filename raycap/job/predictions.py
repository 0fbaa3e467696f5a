"""Joins the submitted steps' rows into a record for each image, and writes them as predictions.parquet."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from raycap.corpus.corpus import Corpus
from raycap.corpus.submissions import FALLBACK_CAPTION, caption_of, concepts_of
from raycap.job.graph import Graph
from raycap.job.rejects import rejects_of
from raycap.records import Candidate, Concept, Record
from raycap.steps.core.contract import Facts, Node
from raycap.steps.core.probabilities import Probabilities, columns_of, mean_score, scores_behind

NO_CAPTION = f"The model wrote nothing, so the caption is '{FALLBACK_CAPTION}'"
CUT = "The caption reached max_tokens, and was cut off"


def add_probabilities(graph: Graph) -> list[Node]:
    """Adds the step that saves storing the submitted concepts' scores, if they have any, and returns it."""
    concepts = graph.submitted.get("concepts")
    added = [Probabilities.of(concepts, scores)] if concepts and (scores := scores_behind(concepts)) else []
    graph.nodes |= {node.name: node for node in added}
    return added


class Recorder:
    def __init__(self, graph: Graph, names: Mapping[str, str], facts: Callable[[Node], Facts]) -> None:
        self.names = names
        self.captions, self.concepts = graph.submitted.get("captions"), graph.submitted.get("concepts")
        self.looked_up = next(
            (each for each in graph.nodes.values() if each.step.yields == "probabilities"), None
        )
        self.scores = scores_behind(self.concepts) if self.concepts and not self.looked_up else []
        self.columns = [columns_of(facts(node)["vocabulary"]) for node in self.scores]

    @property
    def nodes(self) -> list[Node]:
        """Those whose rows a record is made of."""
        return [node for node in (self.captions, self.concepts, self.looked_up, *self.scores) if node]

    def record(self, key: str, rows: Mapping[Node, Any], warnings: Sequence[str] = ()) -> Record:
        """`rows` has this image's row in each of `nodes`."""
        cuis = concepts_of(rows[self.concepts]) if self.concepts else []
        pairs = zip(cuis, self._probabilities(cuis, rows), strict=True)
        concepts = [Concept(cui, self.names.get(cui), probability) for cui, probability in pairs]
        if not self.captions:
            return Record(key, concepts=concepts, warnings=list(warnings))
        candidates = [
            each if isinstance(each, Candidate) else Candidate(each) for each in rows[self.captions]
        ]
        caption = caption_of(candidates)
        notes = [*warnings, *[NO_CAPTION] * (caption == FALLBACK_CAPTION)]
        notes += [CUT for each in candidates[:1] if each.is_cut]
        return Record(key, caption, candidates, concepts, notes)

    def _probabilities(self, cuis: list[str], rows: Mapping[Node, Any]) -> list[float | None]:
        if self.looked_up:
            return list(map(float, rows[self.looked_up]))
        scores = [rows[node] for node in self.scores]
        return [mean_score(cui, self.columns, scores) if scores else None for cui in cuis]


def stored_records(graph: Graph, corpus: Corpus, split: str) -> Iterator[list[Record]]:
    """Shard by shard, so that one shard's scores are held at a time. Unreadable images come last."""
    recorder = Recorder(graph, corpus.names, lambda node: node.rows[split].facts)
    nodes = recorder.nodes
    lineage = {each for node in nodes for each in node.lineage()}
    rejects = {key: reason for (part, key), reason in rejects_of(lineage).items() if part == split}
    for shards in zip(*(node.shards(split) for node in nodes), strict=True):
        rows = {
            node: dict(zip(*shard.read(), strict=True)) for node, shard in zip(nodes, shards, strict=True)
        }
        yield [
            recorder.record(key, {node: each[key] for node, each in rows.items()})
            for key in rows[nodes[0]]
            if key not in rejects
        ]
    yield [Record(key, error=reason) for key, reason in rejects.items()]


def predictions_table(shards: Iterator[list[Record]]) -> bytes:
    import pyarrow as pa
    from pyarrow import parquet

    text, texts = pa.string(), pa.list_(pa.string())
    schema = pa.schema(
        {
            "ID": text,
            "caption": text,
            "candidates": texts,
            "scores": pa.list_(pa.float32()),
            "concepts": texts,
            "names": texts,
            "probabilities": pa.list_(pa.float32()),
            "error": text,
        }
    )
    batches = [pa.RecordBatch.from_pylist(list(map(_row, records)), schema) for records in shards]
    parquet.write_table(pa.Table.from_batches(batches, schema), sink := pa.BufferOutputStream())
    return bytes(sink.getvalue())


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
    }
