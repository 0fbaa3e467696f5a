"""`raycap score`."""

from typing import Annotated

import typer

from raycap.cli.shared.metric_options import (
    Device,
    GoldColumns,
    Images,
    Manual,
    Metrics,
    Models,
    Names,
    assigned,
    columns_of,
    listed,
    span,
)
from raycap.cli.shared.options_and_output import Json, print_json, print_table, reported


def score(
    gold: Annotated[str, typer.Option(help="The true concepts or captions.")],
    pred: Annotated[str, typer.Option(help="A submission for the same IDs, in any order.")],
    manual: Manual = None,
    metrics: Metrics = None,
    images: Images = None,
    names: Names = None,
    models: Models = None,
    device: Device = "auto",
    intervals: Annotated[bool, typer.Option("--intervals", help="Add 95% intervals to the JSON.")] = False,
    column: GoldColumns = None,
    as_json: Json = False,
) -> None:
    """Score a submission as the challenge's evaluator does. By default, by the metrics that need no model."""
    from raycap.metrics.scoring import interval_of, means
    from raycap.metrics.submission_files import Marking
    from raycap.progress import Progress

    with reported(as_json):
        marking = Marking(
            gold, manual, listed(metrics), images, names, assigned(models), device, columns_of(column)
        )
        (scores,) = marking.score([pred], Progress())
        patients = marking.patients(pred) if intervals or not as_json else None
    if as_json and not intervals:
        print_json(means(scores))
        return
    bounds = {name: interval_of(name, each, patients) for name, each in scores.items()}
    if as_json:
        print_json({**means(scores), "intervals": bounds})
    else:
        rows = ((name, mean, span(bounds[name])) for name, mean in means(scores).items())
        print_table(("metric", "score", "95% interval"), rows)
