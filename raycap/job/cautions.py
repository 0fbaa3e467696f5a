"""What the user should know of a job before it trains, and of its submission afterwards."""

from collections.abc import Iterator, Sequence

from raycap.corpus.submissions import FALLBACK_CAPTION, is_formula
from raycap.errors import sample
from raycap.job.graph import Graph
from raycap.steps.core.training import TrainingStep, cut_warnings


def of_job(graph: Graph, trains_on_all: bool = False) -> Iterator[str]:
    for name, node in {node.step_name: node for node in graph.nodes.values()}.items():
        takes_all = any(getattr(each.step, "valid", 1) == 0 for each in node.inputs.get("split", ()))
        if isinstance(node.step, TrainingStep) and (takes_all or trains_on_all):
            train = node.step.train
            judging = {
                "early stopping": train.patience is not None,
                f"`keep: {train.keep}`": train.keep != "last",
                "the `plateau` schedule": train.schedule == "plateau",
            }
            if used := [what for what, is_used in judging.items() if is_used]:
                yield (
                    f"{name}: it validates on images that it trains on, which misleads "
                    f"{' and '.join(used)}. `raycap refit` trains on all images with the choices of a "
                    "finished run."
                )


def of_training(graph: Graph) -> Iterator[str]:
    for node in graph.nodes.values():
        if isinstance(node.step, TrainingStep) and node.fitted:
            yield from cut_warnings(node, node.fit.facts)


def of_submission(ids: Sequence[str], uncaptioned: Sequence[str], cut: Sequence[str]) -> Iterator[str]:
    if uncaptioned:
        yield (
            f"The model wrote nothing for {len(uncaptioned):,} of {len(ids):,} images, which are submitted "
            f"as '{FALLBACK_CAPTION}': {sample(uncaptioned)}"
        )
    if cut:
        yield f"{len(cut):,} of {len(ids):,} captions reached `max_tokens`, and were cut off: {sample(cut)}"
    if formulas := list(filter(is_formula, ids)):
        yield (
            f"A spreadsheet would run {len(formulas):,} of the IDs as formulas: {sample(formulas)}. A "
            "submission must hold them as they are, so import its ID column as text."
        )
