"""Writes report.html from what a run folder holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import raycap
from raycap.corpus.corpus import Corpus
from raycap.errors import InputError
from raycap.files import Place
from raycap.job import outputs
from raycap.job.evidence.other_corpus import other_corpus, relabelled
from raycap.job.finished_run import Finished, open_finished
from raycap.job.own_code import recorded_job
from raycap.job.run_record import BY_PATIENT, EVALUATED, RUN, is_scored, read_scored
from raycap.job.spec.files import read_job
from raycap.job.spec.report_settings import Report
from raycap.job.workspace import corpus_of, job_document
from raycap.progress import Progress
from raycap.store.folder import Folder
from raycap.store.results import RECORD, fingerprint

SHAREABLE = "report-shareable.html"

# The page names its inputs' fingerprint within this many bytes.
_HEAD = 512


def write_report(out: Folder, corpus: Corpus, force: bool = False) -> str:
    """At the end of a run. Returns the page's address. A page that was made from the same inputs is kept."""
    from raycap.report.gather.rerun import record_environment

    record = read_scored(out)
    record_environment(out, record, computed=force)
    stamp = _stamp(out, record, corpus)
    if force or not out.exists(outputs.REPORT) or stamp.encode() not in out.read(outputs.REPORT, 0, _HEAD):
        out.write(
            outputs.REPORT,
            _page(open_finished(out, record, corpus), record, recorded_job(record).report, stamp),
        )
    return f"{out.address}/{outputs.REPORT}"


def rebuild_report(
    run: Place,
    *,
    data: Place | None = None,
    shareable: bool = False,
    images: int | None = None,
    ids: Sequence[str] = (),
    progress: bool = True,
) -> dict[str, Any]:
    """What `raycap report --json` prints. `data` is the run's corpus, if it has moved.

    A `shareable` page is a file of its own, so that no later run can put images into it.
    """
    out = Folder(run)
    if not (is_scored(out) and out.exists(outputs.METRICS)):
        raise InputError(f"{run} is not a finished run: it needs {RUN} and {outputs.METRICS}.")
    record = read_scored(out)
    wishes: dict[str, Any] = {"shareable": True} if shareable else {}
    wishes |= {} if images is None else {"images": images}
    settings = recorded_job(
        record, record["job"] | {"report": record["job"].get("report", {}) | wishes}
    ).report
    if settings.shareable and (ids or images):
        raise InputError("A shareable page holds no images, so it takes neither --ids nor --images.")
    finished = opened(out, record, data, Progress(progress))
    name = SHAREABLE if shareable else outputs.REPORT
    out.write(name, _page(finished, record, settings, _stamp(out, record, finished.corpus), ids))
    return {"out": out.address, "report": f"{out.address}/{name}"}


def opened(out: Folder, record: Mapping[str, Any], data: Place | None, progress: Progress) -> Finished:
    """A finished run with its corpus, which is at `data` if it has moved."""
    job = recorded_job(record, job_document(record["job"], data, None))
    try:
        if about := record.get(EVALUATED):
            corpus = other_corpus(job, about["split"], progress, BY_PATIENT in record)
            corpus = relabelled(corpus, about["labels"], record["names"])
        else:
            corpus = corpus_of(job, progress, BY_PATIENT in record)
        run = open_finished(out, record, corpus)
        _require_same_labels(run)
    except InputError as error:
        error.add_note("The page needs the run's corpus. If it has moved, give --data.")
        raise
    return run


def _stamp(out: Folder, record: Mapping[str, Any], corpus: Corpus) -> str:
    labels = [(split.ids, split.concepts, split.manual, split.captions) for split in corpus.splits.values()]
    records = record, out.read_record(outputs.METRICS), _sweep_won(out, record["job"])
    return fingerprint([raycap.__version__, out.name, *records, labels, corpus.names])


def _page(
    run: Finished, record: Mapping[str, Any], settings: Report, stamp: str, ids: Sequence[str] = ()
) -> bytes:
    from raycap.report.gather.page import page_of
    from raycap.report.render.page import render

    return render(page_of(run, record, settings, _sweep_won(run.out, record["job"]), stamp, ids))


def _require_same_labels(run: Finished) -> None:
    """Else an example's score would stand beside other gold than it was scored against."""
    for task, node in run.graph.submitted.items():
        for split, result in run.graph.scorers[node.name].rows.items():
            scored_on = result.read_record(RECORD)["identity"]["labels"]
            if scored_on != fingerprint(run.corpus.labels(split, task)):
                raise InputError(
                    f"The {split} {task} of {run.corpus.address} are not those that the run was scored on. "
                    "Run the job again to score on them."
                )


def _sweep_won(out: Folder, job: Mapping[str, Any]) -> dict[str, Any] | None:
    """The folder's sweep, unless another job has run there since. Empty where it left no summary."""
    if not out.exists(outputs.SWEEP_RESULTS):
        return None
    if out.exists(outputs.SWEEP_SUMMARY):
        summary = out.read_record(outputs.SWEEP_SUMMARY)
        return summary if summary["winner"] == fingerprint(job) else None
    try:
        return {} if read_job(f"{out.address}/{outputs.SWEEP_BEST}") == job else None
    except InputError:
        return None
