"""The `tag` step on Ray, from stored shard to stored shard, against its scorer in a bare loop over arrays."""

from typing import Any

import numpy as np

from benchmarks.inputs import SOURCE
from benchmarks.machine import CORES
from benchmarks.steady import tagging
from benchmarks.taggers import BACKBONE, SIZE, tagger
from benchmarks.timing import TURNS, in_turns, timed
from raycap.concepts.taggers.onnx_export import exported
from raycap.concepts.taggers.onnx_scorer import OnnxScorer
from raycap.store.shards import read_all


def measure(repeats: int = TURNS) -> dict[str, Any]:
    with tagging(CORES) as (on_actors, node, weights):
        pixels, stored = (read_all(each.shards("test")).values for each in (node.input("images"), node))
        scorer, shares = OnnxScorer(exported(tagger(weights), SIZE), CORES), {}
        if not np.array_equal(scorer(pixels[:128]), stored[:128]):
            raise AssertionError("The step and the loop give different scores.")

        def on_ray() -> float:
            figures = on_actors(CORES)
            shares.update({name: round(share, 3) for name, share in figures["shares"].items()})
            return float(figures["images_per_second"])

        sides = {"raycap": on_ray, "peer": lambda: len(pixels) / timed(scorer, pixels)[0]}
        result = in_turns(sides, repeats, "images_per_second")
    return result | {"shares_of_an_actor": shares, "scores": "identical", "inputs": SOURCE, "model": BACKBONE}
