"""Steps whose workers note what they are given, and a way to run them as one pipeline."""

import json
import os
import signal
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np

from raycap.corpus.layouts.discover import NEW, open_images
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.kept_models import kept
from raycap.errors import InputError
from raycap.pipeline.applying import add_step, apply
from raycap.pipeline.runner import Runner
from raycap.pipeline.stages import Pipeline
from raycap.progress import Progress
from raycap.steps.core import BatchSize, Context, Input, Stage, StagedStep
from raycap.steps.core.contract import Node
from raycap.steps.images.decode import Decode
from raycap.store.folder import Folder
from raycap.store.results import Result
from raycap.store.shards import read_all


def note(log, **what):
    with open(log, "a") as file:
        print(json.dumps(what | {"pid": os.getpid()}), file=file)


def notes(log, event):
    lines = map(json.loads, Path(log).read_text().splitlines())
    return [each for each in lines if each["event"] == event]


class Summing(StagedStep):
    """Each row's sum, as a vector of one number."""

    yields = "embeddings"
    work = "inference"
    decodes_text = True

    rows: Annotated[str, Input("pixels", "embeddings")] = ""
    log: str
    size: int = 4
    model: str = "one"
    fault: str = ""
    tensors: bool = False
    deletes: str = ""

    def stage(self, site):
        if self.deletes:
            os.unlink(self.deletes)
        load = partial(self._load, site.node.name)
        return Stage(site.node.parents, load, BatchSize(self.size, self.size), takes_tensors=self.tensors)

    def _load(self, name):
        if self.fault == "model":
            raise InputError("no such model")
        kept(self.model, lambda: note(self.log, event="load", model=self.model))
        return partial(self._compute, name)

    def _compute(self, name, ids, values):
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
        note(self.log, event="batch", step=name, ids=ids, gpus=gpus, type=type(values).__name__)
        if ids[0].endswith("_12") and self.fault == "bug":
            raise ZeroDivisionError("oops")
        if self.fault == "kill" and len(notes(self.log, "batch")) == 4:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.tensors:
            import torch

            return torch.as_tensor(values).flatten(1).float().sum(1, keepdim=True)
        return values.reshape(len(ids), -1).sum(1, np.float32, keepdims=True)


def run_steps(images, store, steps, placement, runner=None, shard_size=2, size=16):
    """Decodes the images, chains the steps, stores the last one's rows, and returns them."""
    corpus, runner = open_images(images), runner or Runner(Runtime())
    nodes = [Node("pixels", Decode(use="decode", size=size), {})]
    for number, step in enumerate(steps):
        nodes.append(Node(f"step{number}", step, {"rows": [nodes[-1]]}))
    pipeline = Pipeline(placement, kept={(nodes[-1], NEW)})
    for node in nodes:
        node.rows[NEW] = Result(f"{store}/{node.name}")
        node.shard_counts[NEW] = -(-len(corpus.splits[NEW].ids) // shard_size)
        context = Context(
            node, corpus, shard_size, placement, Folder(store), runner.runtime, Progress(False), runner
        )
        add_step(pipeline, context, [NEW])
    apply(pipeline, {node: [NEW] for node in nodes}, context, runner.run)
    ids, values = read_all(nodes[-1].shards(NEW))
    return dict(zip(ids, values[:, 0].tolist(), strict=True))


def sums_of(images, size=16):
    """The oracle: Pillow alone, one file at a time."""
    from PIL import Image

    return {
        file.stem: float(
            np.asarray(Image.open(file).resize((size, size), Image.BICUBIC).convert("RGB")).sum()
        )
        for file in Path(images).iterdir()
        if file.stat().st_size
    }
