"""`raycap check`."""

from typing import Annotated, Any

import typer

from raycap.cli.common import Json, print_json, print_table, reported
from raycap.errors import InputError

_SHOWN_REJECTS = 20


def check(
    data: Annotated[str, typer.Argument(help="The corpus: a folder or an fsspec address.")],
    as_json: Json = False,
) -> None:
    """Describe a corpus and open every image. Exits with 2 if a job would fail on its rejects."""
    from raycap.corpus import check as checks
    from raycap.corpus.layout import open_corpus
    from raycap.job.rejects import MAX_REJECTS, require_few
    from raycap.progress import Progress

    with reported(as_json):
        corpus = open_corpus(data)
        with Progress().meter("check", sum(len(split.ids) for split in corpus.splits.values())) as meter:
            report = checks.check(corpus, meter.update)
    report["errors"] = []
    for name, split in corpus.splits.items():
        reasons = [reject["reason"] for reject in report["rejects"] if reject["split"] == name]
        try:
            require_few(name, len(split.ids), reasons, MAX_REJECTS)
        except InputError as error:
            report["errors"].append(str(error))
    (print_json if as_json else _show)(report)
    if report["errors"]:
        raise typer.Exit(2)


def _show(report: dict[str, Any]) -> None:
    splits, rejects = report["splits"], report["rejects"]
    rows = [
        [
            fact.replace("_", " "),
            *(None if each[fact] is None else f"{each[fact]:,}" for each in splits.values()),
        ]
        for fact in next(iter(splits.values()))
    ]
    print_table(("", *splits), rows)
    if rejects:
        print_table(
            ("split", "ID", "cannot be read"), (list(each.values()) for each in rejects[:_SHOWN_REJECTS])
        )
    if len(rejects) > _SHOWN_REJECTS:
        print(f"--json lists all {len(rejects):,} unreadable images.")
    for label, lines in (("Warning", report["warnings"]), ("Error", report["errors"])):
        for line in lines:
            print(f"{label}: {line}")
    if not rejects and not report["warnings"]:
        print("No faults found.")
