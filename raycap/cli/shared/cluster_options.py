"""What the commands that talk to a cluster's Jobs API share."""

from typing import Annotated, Any

import typer

from raycap.cli.bench import show_bench
from raycap.cli.shared.options_and_output import print_json
from raycap.cli.shared.run_tables import show

JobId = Annotated[str, typer.Argument(metavar="ID", help="What `raycap submit` printed.")]
Url = Annotated[
    str | None,
    typer.Option(
        "--address",
        metavar="URL",
        help="Ray's dashboard, as in http://127.0.0.1:8265. By default, RAY_API_SERVER_ADDRESS.",
    ),
]
Wait = Annotated[
    bool, typer.Option("--wait", help="Show the job's progress, and end with its results and exit status.")
]


def show_outcome(outcome: dict[str, Any], as_json: bool) -> None:
    """As the command would have shown it on this machine."""
    if "submissions" in outcome or "runnable" in outcome:
        show(outcome, as_json)
    elif as_json:
        print_json(outcome)
    elif "projected_seconds" in outcome:
        show_bench(outcome)
    else:
        print_fields(outcome)


def print_fields(fields: dict[str, Any]) -> None:
    print("\n".join(f"{name}: {value}" for name, value in fields.items() if value not in (None, "")))
