"""`join_embeddings`: several encoders' vectors as one, in which each encoder counts alike.

The cosine of two joined vectors is the mean of the encoders' cosines.
"""

from functools import partial
from typing import Annotated

import numpy as np
from pydantic import Field
from safetensors.numpy import load, save

from raycap.errors import InputError
from raycap.retrieval.centring import centred_units, mean_of
from raycap.steps.core.contract import Context, Facts, Input
from raycap.steps.core.stage import Compute, Site, Stage, StagedStep
from raycap.steps.retrieval.pool import on_a_worker
from raycap.store.results import Result

_CENTRES = "centres.safetensors"


class JoinEmbeddings(StagedStep):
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

    def stage(self, site: Site) -> Stage:
        sources = site.node.inputs["of"]
        bf16 = any(site.facts(each).get("bf16") for each in sources)
        return Stage(sources, partial(_joiner, site.node.fit), facts={"bf16": bf16})


def _joiner(fit: Result) -> Compute:
    centres = load(fit.read(_CENTRES))

    def compute(ids: list[str], *parts: np.ndarray) -> np.ndarray:
        units = [centred_units(part, centres[str(place)]) for place, part in enumerate(parts)]
        return np.hstack(units) / len(parts) ** 0.5

    return compute
