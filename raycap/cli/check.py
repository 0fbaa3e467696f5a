"""`raycap check`."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from raycap.cli.shared.metric_options import ColumnNames, columns_of
from raycap.cli.shared.options_and_output import Json, Set, print_json, print_table, reported
from raycap.errors import InputError
from raycap.progress import Progress

if TYPE_CHECKING:
    from raycap.corpus.corpus import Corpus
    from raycap.corpus.tables.columns import Columns
    from raycap.job.spec.schema import Job

_SHOWN = 20


def check(
    data: Annotated[
        str | None,
        typer.Argument(
            help="A folder, zip, tar file or table, on disk or at an address. Or a job file, for its corpus."
        ),
    ] = None,
    submission: Annotated[
        str | None, typer.Option(help="Check this submission, .csv or .zip, against the 2026 rules instead.")
    ] = None,
    gold: Annotated[
        str | None, typer.Option(help="A table with the submission's IDs. By default, DATA's test split.")
    ] = None,
    column: ColumnNames = None,
    as_json: Json = False,
    sheet: Annotated[
        str | None, typer.Option(help="Write a contact sheet of the images as raycap sees them, as a PNG.")
    ] = None,
    window: Annotated[
        list[str] | None,
        typer.Option(help="See CT through this window: a name such as lung, or LEVEL/WIDTH. Once or thrice."),
    ] = None,
    corpus: Annotated[
        str | None, typer.Option("--data", help="With a job: the corpus, in place of the one that it names.")
    ] = None,
    assignments: Set = None,
) -> None:
    """Describe a corpus and open every image, or check a submission. Exits with 2 if either would fail."""
    with reported(as_json):
        job, columns = None, columns_of(column)
        if data and (data.lower().endswith((".yaml", ".yml")) or corpus or assignments):
            job = _job(data, corpus, assignments or [], columns)
            data, columns = None if gold else job.data, job.columns
            if not data and not gold:
                raise InputError("The job names no corpus. Give --data, or set `data` in the job file.")
        elif corpus:
            data = corpus
        if data and not job and not submission and (gold or _is_submission(data, columns)):
            data, submission = None, data
        if submission and (sheet or window):
            raise InputError("--sheet and --window are for a corpus, and a submission has no images.")
        if submission:
            report = _of_submission(submission, data, gold, columns, job)
        elif data:
            report = _of_corpus(data, columns, job, sheet, window or [])
        else:
            raise InputError("Name a corpus, or give --submission.")
    (print_json if as_json else _show_submission if submission else _show_corpus)(report)
    if report["errors"]:
        raise typer.Exit(2)


def _is_submission(data: str, columns: "Columns") -> bool:
    from raycap.corpus.image_tables.lists import has_column_of_paths
    from raycap.corpus.layouts.file_roles import table_stem

    return not has_column_of_paths(data, columns) if table_stem(data) else data.endswith("submission.zip")


def _job(file: str, data: str | None, assignments: list[str], columns: "Columns") -> "Job":
    """`columns` are those of --column, which go before the job's."""
    from raycap.job.graph import build_graph
    from raycap.job.spec.files import parse_assignments
    from raycap.job.spec.schema import validate
    from raycap.job.workspace import job_document

    named = {f"columns.{role}": name for role, name in columns.model_dump(exclude_unset=True).items()}
    build_graph(job := validate(job_document(file, data, parse_assignments(assignments) | named)))
    return job


def _opened(data: str, columns: "Columns", job: "Job | None", **options: Any) -> "Corpus":
    """With the splits that the job would make, before any `resplit`."""
    from raycap.corpus.layouts.discover import open_corpus
    from raycap.job.workspace import corpus_of

    if job and job.unlabelled:
        return corpus_of(job, Progress(False))
    return open_corpus(data, columns, job.holdout if job else None, **options)


def _of_corpus(
    data: str, columns: "Columns", job: "Job | None", sheet: str | None, windows: list[str]
) -> dict[str, Any]:
    from raycap.corpus.checks import describe as checks
    from raycap.corpus.checks.contact_sheet import write_sheet
    from raycap.corpus.checks.findings import repeats, summaries
    from raycap.corpus.images.windows import windows_from
    from raycap.job.rejects import MAX_REJECTS, require_few

    if sheet and not sheet.lower().endswith(".png"):
        raise InputError(
            f"The contact sheet is a PNG file, so --sheet must end in .png, and {sheet} does not."
        )
    own = (
        (getattr(step, "window", None) for step in job.steps.values() if step.kind == "decode") if job else ()
    )
    window = windows_from([_window(each) for each in windows] or None) or next(iter(own), None)
    corpus = _opened(data, columns, job, bear_repeats=True, say=(progress := Progress()).say)
    with progress.meter("check", sum(len(split.ids) for split in corpus.splits.values())) as meter:
        report = checks.check(corpus, meter.update, window)
    if sheet:
        blank = [(each["split"], each["subject"]) for each in report["findings"] if each["kind"] == "blank"]
        shown = write_sheet(sheet, corpus, blank, window)
        report["notes"] = [*report["notes"], f"{sheet} shows {shown:,} images as raycap sees them."]
    report["errors"] = summaries(repeats(corpus))
    for name, split in corpus.splits.items():
        reasons = [reject["reason"] for reject in report["rejects"] if reject["split"] == name]
        try:
            require_few(name, len(split.ids), reasons, job.max_rejects if job else MAX_REJECTS)
        except InputError as error:
            report["errors"].append(str(error))
    return report


def _window(text: str) -> str | dict[str, str]:
    level, slash, width = text.partition("/")
    return {"level": level, "width": width} if slash else text


def _of_submission(
    submission: str, data: str | None, gold: str | None, columns: "Columns", job: "Job | None"
) -> dict[str, Any]:
    from raycap.corpus.checks.submission_rules import check_submission
    from raycap.corpus.tables.labels import TASKS, Task, read_table, require_columns

    def order(task: Task) -> list[str]:
        if gold:
            require_columns(gold, columns)
            return read_table(gold, TASKS, columns).origin.ids
        return list(_opened(str(data), columns, job).split("test").submission_order(task))

    if data and gold:
        raise InputError("Give the ground truth once: as DATA, or with --gold.")
    report = check_submission(submission, order if data or gold else None)
    unchecked = "Without DATA or --gold, missing and unknown IDs and their order are not checked."
    return report | {
        "notes": [] if data or gold else [unchecked],
        "warnings": list(map(_line, report["advice"])),
        "errors": list(map(_line, report["findings"])),
    }


def _line(finding: dict[str, Any]) -> str:
    unit = "row" if str(finding["file"]).lower().endswith(".parquet") else "line"
    place = [finding["file"] or finding["split"], finding["line"] and f"{unit} {finding['line']}"]
    return f"{', '.join(filter(None, place))}: {finding['message']}"


def _show_submission(report: dict[str, Any]) -> None:
    for note in report["notes"]:
        print(f"Note: {note}")
    for label, noun in (("warning", "warnings"), ("error", "faults")):
        for line in (lines := report[f"{label}s"])[:_SHOWN]:
            print(f"{label.title()}: {line}")
        if len(lines) > _SHOWN:
            print(f"--json lists {len(lines):,} {noun}.")
    if not report["errors"]:
        verdict = "The 2026 checker's rules allow the" if report["warnings"] else "No faults found in"
        print(f"{verdict} {report['rows']:,} rows of {report['task']}.")


def _show_corpus(report: dict[str, Any]) -> None:
    splits, findings = report["splits"], report["findings"]
    rows = [
        [
            fact.replace("_", " "),
            *(None if each[fact] is None else f"{each[fact]:,}" for each in splits.values()),
        ]
        for fact in next(iter(splits.values()))
    ]
    print_table(("", *splits), rows)
    counts: Counter[str] = Counter()
    for finding in findings:
        counts[finding["kind"]] += 1
        if counts[finding["kind"]] <= _SHOWN:
            print(_line(finding))
    if max(counts.values(), default=0) > _SHOWN:
        print(f"These are the first {_SHOWN} of each kind. --json lists all {len(findings):,}.")
    for label in ("note", "warning", "error"):
        for line in report[f"{label}s"]:
            print(f"{label.title()}: {line}")
    if not findings:
        print("No faults found.")
