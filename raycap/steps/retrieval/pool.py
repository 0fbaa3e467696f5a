"""Steps that look up similar images among the labelled ones, and hand on their captions."""

import json
from collections.abc import Callable, Container, Iterable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field

from raycap.corpus.tables.labels import Task
from raycap.engine.resources import Resources, Work
from raycap.errors import InputError
from raycap.steps.core.contract import Context, Facts, Input, Product
from raycap.steps.core.learner import Learner
from raycap.steps.core.own_patient import keep_patients
from raycap.steps.core.stage import Site, StagedStep
from raycap.store.results import Result
from raycap.store.shards import RowReader, Rows, Shard

if TYPE_CHECKING:
    from raycap.retrieval.index import Index

_CAPTIONS = "captions.json"


class Retriever(StagedStep, Learner):
    yields: ClassVar[Product] = "neighbours"
    learns: ClassVar[Task] = "captions"
    work: ClassVar[Work] = "inference"
    avoids_own_patient: ClassVar[bool] = True

    embeddings: Annotated[str, Input("embeddings")]
    """The step that gives the embeddings."""
    count: int = Field(3, ge=1, le=1024)
    """How many neighbours to find for each image."""
    floor: float = Field(-1.0, ge=-1, le=1)
    """The least cosine similarity of a neighbour."""
    pool: tuple[Literal["train", "valid", "dev"], ...] = Field(("train",), min_length=1)
    """The splits that neighbours come from. What is built on them is not scored on these splits."""

    def needs(self) -> tuple[Work, Resources] | None:
        # Each actor holds the whole index, so a node gets a few with many threads, and not one for each core.
        return self.work, self.resources.model_copy(update={"gpus": 0})

    def fit_splits(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(split for part in self.pool for split in self.corpus_splits(part)))

    def memorises(self) -> tuple[str, ...]:
        return tuple(part for part in self.pool if part != "train")

    def keep_pool(self, context: Context) -> Facts:
        """Keeps the captions, and names the stored embeddings."""
        captions, facts = readable_pool(self, context, self.pool)
        captions = {key: " ".join(text.split()) for key, text in captions.items() if text.strip()}
        if not captions:
            raise InputError(f"{context.node.name}: no image of its pool is readable and has a caption.")
        context.node.fit.write(_CAPTIONS, json.dumps(captions).encode())
        return {"images": len(captions), **facts, **keep_patients(context)}


def pool_of(
    step: Learner, context: Context, parts: Iterable[str]
) -> tuple[list[Shard], dict[str, Any], Facts]:
    """The shards of these parts' embeddings, their labels, and the facts that `pool_rows` reads."""
    source = context.node.input("embeddings")
    shards: dict[tuple[str, int], Shard] = {}
    labels: dict[str, Any] = {}
    for part in parts:
        own, more = step.part(context, source, part)
        shards |= {(shard.folder.name, shard.number): shard for shard in own}
        labels |= more
    bf16 = any(source.rows[split].facts["bf16"] for split in step.fit_splits())
    return list(shards.values()), labels, {"shards": list(shards), "bf16": bf16}


def readable_pool(step: Learner, context: Context, parts: Iterable[str]) -> tuple[dict[str, Any], Facts]:
    """The labels of those of these parts' images that have an embedding, and the facts for `pool_rows`."""
    shards, labels, facts = pool_of(step, context, parts)
    readable = RowReader(shards).places
    return {key: label for key, label in labels.items() if key in readable}, facts


def on_a_worker(context: Context, work: Callable[[], None]) -> None:
    """For a fit that reads the pool's embeddings, which the driver never holds."""
    context.runner.call(work, context.placement)
    context.stop_if_cancelled()


def pool_captions(fit: Result) -> dict[str, str]:
    return dict(json.loads(fit.read(_CAPTIONS)))


def pool_rows(fit: Result, facts: Facts, wanted: Container[str]) -> Iterator[Rows]:
    for name, number in facts["shards"]:
        rows = Shard(fit.parent / name, number, False).read()
        if ids := [key for key in rows.ids if key in wanted]:
            yield rows.take(ids)


def exact_index(fit: Result, wanted: Container[str], threads: int, copy: float) -> "Index":
    from raycap.retrieval.index import Index

    index = None
    for rows in pool_rows(fit, fit.facts, wanted):
        index = index or Index(rows.values.shape[1], threads, copy)
        index.add(*rows)
    if index is None:
        raise InputError("No training image is both readable and labelled.")
    return index


def copy_similarity(site: Site) -> float:
    """From which cosine two embeddings are of the same picture."""
    from raycap.retrieval.index import COPY, COPY_IN_BF16

    # A stored k-NN fit may not say.
    facts = site.node.fit.facts, site.facts(site.node.input("embeddings"))
    return COPY_IN_BF16 if any(each.get("bf16") for each in facts) else COPY
