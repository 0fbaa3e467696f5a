"""Writes report.html from what a run folder holds."""

from collections.abc import Mapping
from typing import Any

import raycap
from raycap.corpus.corpus import Corpus
from raycap.errors import InputError
from raycap.files import Place
from raycap.job import outputs
from raycap.job.finished_run import Finished, open_finished
from raycap.job.own_code import recorded_job
from raycap.job.run_record import read_run
from raycap.job.spec.files import read_job
from raycap.job.workspace import corpus_of, job_document
from raycap.progress import Progress
from raycap.store.folder import Folder
from raycap.store.results import RECORD, fingerprint

# The page names its inputs' fingerprint within this many bytes.
_HEAD = 512


def write_report(out: Folder, corpus: Corpus, force: bool = False) -> str:
    """Returns the page's address. A page that was made from the same inputs is kept."""
    record = read_run(out)
    search = _sweep_won(out, record["job"])
    labels = [(split.ids, split.concepts, split.manual, split.captions) for split in corpus.splits.values()]
    stamp = fingerprint([raycap.__version__, out.name, record, search, labels, corpus.names])
    if force or not out.exists(outputs.REPORT) or stamp.encode() not in out.read(outputs.REPORT, 0, _HEAD):
        from raycap.report.gather.page import page_of
        from raycap.report.render.page import render

        out.write(
            outputs.REPORT, render(page_of(open_finished(out, record, corpus), record["job"], search, stamp))
        )
    return f"{out.address}/{outputs.REPORT}"


def rebuild_report(run: Place, *, data: Place | None = None, progress: bool = True) -> dict[str, Any]:
    """What `raycap report --json` prints. `data` is the run's corpus, if it has moved."""
    out = Folder(run)
    if not (out.exists(outputs.RUN) and out.exists(outputs.METRICS)):
        raise InputError(f"{run} is not a finished run: it needs {outputs.RUN} and {outputs.METRICS}.")
    record = read_run(out)
    job = recorded_job(record, job_document(record["job"], data, None))
    try:
        corpus = corpus_of(job, Progress(progress))
        _require_same_labels(open_finished(out, record, corpus))
    except InputError as error:
        error.add_note("The report needs the run's corpus. If it has moved, give --data.")
        raise
    return {"out": out.address, "report": write_report(out, corpus, force=True)}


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
