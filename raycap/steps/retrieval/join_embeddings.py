"""`join_embeddings`: several encoders' vectors as one, in which each encoder counts alike."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field
from safetensors.numpy import load, save

from raycap.errors import InputError
from raycap.retrieval.centring import centred_units, mean_of
from raycap.steps.core.contract import Compute, Context, Facts, Input, RayStep, streamed
from raycap.steps.core.row_mapping import map_rows
from raycap.steps.retrieval.pool import on_a_worker
from raycap.store.results import Result

_CENTRES = "centres.safetensors"


class JoinEmbeddings(RayStep):
    kind = "join_embeddings"
    yields = "embeddings"
    work = "tasks"

    of: Annotated[list[str], Input("embeddings")] = Field(min_length=1)
    """The steps whose embeddings are centred on the training images, given one length, and joined."""

    def fit_splits(self) -> tuple[str, ...]:
        return ("train",)

    def fit(self, context: Context) -> Facts:
        fit, sources = context.node.fit, [each.shards("train") for each in context.node.inputs["of"]]

        def work() -> None:
            centres = {}
            for place, shards in enumerate(sources):
                if not any(shard.read().ids for shard in shards):
                    raise InputError("No training image is readable.")
                read = (shard.read() for shard in shards)
                centres[str(place)] = mean_of(rows.values for rows in read if rows.ids)
            fit.write(_CENTRES, save(centres))

        on_a_worker(context, work)
        return {}

    @streamed
    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        sources = context.node.inputs["of"]
        bf16 = any(each.facts(splits[0]).get("bf16") for each in sources)
        return map_rows(context, splits, sources, partial(_joiner, context.node.fit), facts={"bf16": bf16})


def _joiner(fit: Result) -> Compute:
    centres = load(fit.read(_CENTRES))

    def compute(ids: list[str], *parts: np.ndarray) -> np.ndarray:
        units = [centred_units(part, centres[str(place)]) for place, part in enumerate(parts)]
        return np.hstack(units) / len(parts) ** 0.5

    return compute
