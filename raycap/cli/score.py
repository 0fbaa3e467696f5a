"""`raycap score`."""

from typing import Annotated, Any

import typer

from raycap.cli.common import Json, print_json, print_table, reported
from raycap.errors import InputError


def score(
    gold: Annotated[str, typer.Option(help="The true concepts or captions.")],
    pred: Annotated[str, typer.Option(help="A submission for the same IDs, in any order.")],
    manual: Annotated[str | None, typer.Option(help="The manual concepts, for f1_secondary.")] = None,
    metrics: Annotated[
        str | None, typer.Option(help="Names, separated by commas. By default, the official ones.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Score a submission as the challenge's evaluator does."""
    with reported(as_json):
        scores = _score(gold, pred, manual, metrics)
    if as_json:
        print_json(scores)
    else:
        print_table(("metric", "score"), scores.items())


def _score(gold: str, pred: str, manual: str | None, metrics: str | None) -> dict[str, float | None]:
    from raycap.corpus.tables import read_captions, read_concepts, tasks_in
    from raycap.metrics.scoring import METRICS, means, metrics_for, per_image, require_metrics

    in_gold, in_pred = tasks_in(gold), tasks_in(pred)
    shared = [task for task in in_gold if task in in_pred]
    if len(shared) != 1:
        raise InputError(
            f"{gold} holds {' and '.join(in_gold)}, and {pred} holds {' and '.join(in_pred)}. "
            "They must have exactly one of the two in common."
        )
    task = shared[0]
    if manual and task != "concepts":
        raise InputError("--manual is for concepts, and these are captions.")
    official = [name for name in metrics_for(task, bool(manual)) if METRICS[name].official]
    names = [name.strip().lower() for name in metrics.split(",")] if metrics else official
    require_metrics(names, task, bool(manual))
    read: Any = read_concepts if task == "concepts" else read_captions
    if not (truth := read(gold)):
        raise InputError(f"{gold} has no rows.")
    return means(per_image(names, read(pred), truth, read_concepts(manual) if manual else None))
