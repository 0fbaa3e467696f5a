"""The `tag` step's steady rate on Ray, which `overhead` and `scaling` compare."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.inputs import Inputs
from benchmarks.taggers import FEW, SIZE, draw_taggers, opened, planned, store_taggers, tagging_job
from raycap.benchmarking.figures import Figures
from raycap.benchmarking.trials import Trials
from raycap.engine.resources import Placement
from raycap.job.executor import Executor
from raycap.steps.core.contract import Node

IMAGES_AN_ACTOR = 1024


class Tagging(NamedTuple):
    on_actors: Callable[[int], Figures]
    """Times the step on so many actors of one core."""
    node: Node
    """It has been run."""
    weights: Path


@contextmanager
def tagging(most_actors: int) -> Iterator[Tagging]:
    with TemporaryDirectory() as scratch:
        inputs, job, out = Inputs(Path(scratch)), tagging_job(1), Path(scratch, "run")
        data = inputs.corpus(FEW | {"test": IMAGES_AN_ACTOR * most_actors})
        store_taggers(job, data, out, weights := draw_taggers(inputs.folder, 1, inputs.pixels(16, SIZE)))
        with opened(job, data, out) as (graph, workspace):
            plan = planned(job, graph, workspace, "scores", ["test"])
            Executor(plan, workspace.runtime, workspace.progress).run()
            trials = Trials(node := graph.nodes["scores"], plan, workspace, "test", IMAGES_AN_ACTOR)
            yield Tagging(lambda actors: trials.time(Placement(actors, 1, 0), {}), node, weights[0])
