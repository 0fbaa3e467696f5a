"""Taggers with random weights, and a job that finds them in its store as if it had trained them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from raycap.concepts.taggers.cnn import CnnTagger
    from raycap.job.graph import Graph
    from raycap.job.plan import Plan
    from raycap.job.workspace import Workspace

BACKBONE = "efficientnet_b0"
SIZE = 224
CONCEPTS = 1948
"""As many as ROCOv2 has."""
FEW = {"train": 2, "valid": 2}


def tagger(weights: Path | str | None = None, backbone: str = BACKBONE) -> "CnnTagger":
    from safetensors.torch import load_file

    from raycap.concepts.taggers.cnn import CnnTagger, load_backbone

    model = CnnTagger(load_backbone(backbone), CONCEPTS)
    if weights:
        model.load_state_dict(load_file(weights))
    return model.eval().requires_grad_(False)


def draw_taggers(folder: Path, count: int, pixels: np.ndarray, backbone: str = BACKBONE) -> list[Path]:
    """Batch norm takes the images' statistics, so that activations keep their scale and scores differ."""
    import torch
    from safetensors.torch import save_file

    files = [folder / f"tagger{seed}.safetensors" for seed in range(count)]
    for seed, file in enumerate(files):
        torch.manual_seed(seed)
        model = tagger(backbone=backbone).train()
        for norm in (each for each in model.modules() if isinstance(each, torch.nn.BatchNorm2d)):
            norm.momentum = 1
        model(torch.tensor(pixels))
        # A handful of concepts pass 0.5, as with a trained tagger.
        model.head.bias.fill_(-1.5)
        save_file(model.state_dict(), file)
    return files


def tagging_job(members: int, backbone: str = BACKBONE, size: int = SIZE) -> dict[str, Any]:
    trained = {"use": "train_tagger", "images": "pixels", "backbone": backbone, "pretrained": False}
    return {
        "device": "cpu",
        "steps": {
            "pixels": {"use": "decode", "size": size},
            "tagger": trained | {"repeat": members},
            "scores": {"use": "tag", "model": "tagger", "images": "pixels"},
        },
    }


@contextmanager
def opened(
    job: Mapping[str, Any], data: Path | str, out: Path | str
) -> Iterator[tuple["Graph", "Workspace"]]:
    from raycap.corpus.layouts.discover import open_corpus
    from raycap.job.graph import build_graph
    from raycap.job.spec.schema import validate
    from raycap.job.workspace import open_workspace
    from raycap.progress import Progress

    with open_workspace(out, open_corpus(data), None, Progress(shown=False)) as workspace:
        yield build_graph(validate(job)), workspace


def planned(
    job: Mapping[str, Any], graph: "Graph", workspace: "Workspace", step: str, splits: Sequence[str]
) -> "Plan":
    from raycap.job.plan import make_plan
    from raycap.job.spec.schema import validate

    targets = {node: splits for node in graph.nodes.values() if node.step_name == step}
    return make_plan(validate(job), graph, targets, workspace.prints, workspace.store).sound()


def store_taggers(
    job: Mapping[str, Any], data: Path | str, out: Path | str, weights: Sequence[Path | str]
) -> None:
    """It reads nothing of the test split."""
    from raycap.training.settings import WEIGHTS

    facts = {"vocabulary": [f"C{number:07}" for number in range(CONCEPTS)]}
    with opened(job, data, out) as (graph, workspace):
        plan = planned(job, graph, workspace, "tagger", ())
        for fit, file in zip((node.fit for node in plan.nodes if node.fitted), weights, strict=True):
            fit.write(WEIGHTS, Path(file).read_bytes())
            fit.commit(plan.identities[fit.name], facts, 0)
