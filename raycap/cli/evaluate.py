"""`raycap evaluate`."""

import gc
from typing import Annotated

import typer

import raycap
from raycap.cli.shared.metric_options import ColumnNames, columns_of, listed
from raycap.cli.shared.options_and_output import Address, AllProbabilities, Json, reported
from raycap.cli.shared.run_tables import show
from raycap.errors import InputError


def evaluate(
    run: Annotated[str, typer.Argument(help="The folder of a finished run, or of an export.")],
    data: Annotated[str, typer.Option(help="A labelled corpus, all of which is scored.")],
    out: Annotated[str, typer.Option(help="The folder for the predictions, the scores and the report.")],
    by: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="Score the subgroups of a column or a DICOM header, such as Sex."
        ),
    ] = None,
    split: Annotated[str | None, typer.Option(help="Score only this split of the corpus.")] = None,
    label: Annotated[
        list[str] | None,
        typer.Option(metavar="THEIRS=OURS", help="A label of the corpus, and the run's for it."),
    ] = None,
    ignore_label: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A label of either side that is not scored.")
    ] = None,
    column: ColumnNames = None,
    metrics: Annotated[
        str | None, typer.Option(help="Further metrics, separated by commas, in place of the job's.")
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="PATH=VALUE", help="Set what only affects speed, or max_rejects."),
    ] = None,
    address: Address = None,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    all_probabilities: AllProbabilities = False,
    as_json: Json = False,
) -> None:
    """Score a finished run on another labelled corpus, such as a second hospital's."""
    # Scoring holds a list for every image, and full collections spent a fifth of the time on walking them.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    with reported(as_json):
        from raycap.job.spec.files import parse_assignments

        if wrong := [each for each in label or () if "=" not in each]:
            raise InputError(
                f"--label takes THEIRS=OURS, such as 'Effusion=Pleural Effusion', not '{wrong[0]}'."
            )
        outcome = raycap.evaluate(
            run,
            data=data,
            out=out,
            by=by or None,
            split=split,
            labels=dict(each.split("=", 1) for each in label or ()),
            ignore_labels=ignore_label or (),
            columns=columns_of(column).model_dump(exclude_unset=True),
            metrics=listed(metrics),
            overrides=parse_assignments(assignments or ()),
            address=address,
            device=device,
            all_probabilities=all_probabilities,
        )
    show(outcome, as_json)
