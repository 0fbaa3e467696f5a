"""`raycap compare`."""

from typing import Annotated, Any

import typer

import raycap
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


def compare(
    a: Annotated[str, typer.Argument(metavar="A", help="A run folder, or with --gold a submission file.")],
    b: Annotated[
        str | None, typer.Argument(metavar="[B]", help="Another. By default, the run A again.")
    ] = None,
    step_a: Annotated[str | None, typer.Option(help="A's step. By default, the submitted ones.")] = None,
    step_b: Annotated[str | None, typer.Option(help="B's step. By default, the submitted ones.")] = None,
    split: Annotated[str | None, typer.Option(help="By default, test, or else dev, or else valid.")] = None,
    gold: Annotated[str | None, typer.Option(help="The true concepts or captions, for files.")] = None,
    manual: Manual = None,
    metrics: Metrics = None,
    images: Images = None,
    names: Names = None,
    models: Models = None,
    device: Device = "auto",
    page: Annotated[
        str | None,
        typer.Option(metavar="FILE.html", help="Write a page with the images where they differ most."),
    ] = None,
    data: Annotated[str | None, typer.Option(help="The runs' corpus for --page, if it has moved.")] = None,
    column: GoldColumns = None,
    as_json: Json = False,
) -> None:
    """Test whether B scores differently from A on the same images."""
    with reported(as_json):
        outcome = raycap.compare(
            a,
            b,
            step_a=step_a,
            step_b=step_b,
            split=split,
            metrics=listed(metrics),
            gold=gold,
            manual=manual,
            images=images,
            names=names,
            models=assigned(models),
            device=device,
            page=page,
            data=data,
            columns=columns_of(column).model_dump(exclude_unset=True),
        )
    if as_json:
        print_json(outcome)
    else:
        _show(outcome)


def _show(outcome: dict[str, Any]) -> None:
    for index, side in enumerate("ab"):
        steps = ", ".join(pair[index] for pair in outcome.get("steps", {}).values())
        print(f"{side.upper()}: {outcome[side]}" + (f" ({steps}, on {outcome['split']})" if steps else ""))
    rows = (
        (
            name,
            test["a"],
            test["b"],
            test["difference"],
            span(test["interval"]),
            test["p_value"],
            test["images"],
            test["patients"],
        )
        for name, test in outcome["metrics"].items()
    )
    units = "studies" if outcome.get("unit") == "study" else "images"
    print_table(("metric", "A", "B", "B - A", "95% interval", "p", units, "patients"), rows)
    if outcome.get("patients_lost"):
        print(
            f"An earlier raycap made these runs, and their corpus is gone, so their {units} count as those "
            "of different patients. If some are of one, run either job again."
        )
    if names := outcome.get("left_out"):
        print(f"Left out, because one side lacks them, or used other models or labels: {', '.join(names)}")
    if chosen := dict.fromkeys(outcome.get("chosen_on_split", ())):
        print(f"Chosen on {outcome['split']}, so their scores there are optimistic: {', '.join(chosen)}")
    if ceilings := outcome.get("uses_gold"):
        print(f"Built on gold labels, and so only a ceiling: {', '.join(ceilings)}")
    if "page" in outcome:
        print(f"Page: {outcome['page']}")
    else:
        print("To see the images on which they differ, add --page compare.html")
