"""Puts the sections together."""

import re
from collections.abc import Mapping
from typing import Any

import raycap
from raycap.corpus.corpus import Corpus
from raycap.corpus.phantoms import NOTICE
from raycap.files import locate
from raycap.job import outputs
from raycap.job.finished_run import Finished
from raycap.job.graph import TASKS
from raycap.job.spec.files import job_text
from raycap.report.gather import curves, faults
from raycap.report.gather.examples import gallery_of
from raycap.report.gather.scores import board_of
from raycap.report.gather.timings import timings_of
from raycap.report.render.corpus import statistics
from raycap.report.render.examples import clipped
from raycap.report.render.page import Page
from raycap.report.render.sweep import search_of
from raycap.store.shards import parquet_columns

_JOB_CHARACTERS = 50_000
# A URL's login and query may be secrets.
_URL = re.compile(r"://(?:[^/\s]*@)?([^\s?'\"]*)(?:\?[^\s'\"]*)?")


def page_of(run: Finished, job: Mapping[str, Any], search: Mapping[str, Any] | None, stamp: str) -> Page:
    """`search` describes the sweep that this job won, if it won one."""
    metrics = run.out.read_record(outputs.METRICS)
    boards = {task: board_of(run, task, metrics) for task in TASKS}
    (training, trained), (thresholds, thresholded) = curves.training_of(run), curves.thresholds_of(run)
    text = job_text({field: value for field, value in job.items() if field not in ("data", "sweep")}).decode()
    sweep = None
    if search is not None:
        aim = f"{search['maximize']} on {search['split']}" if search else "the sweep's metric"
        sweep = search_of(parquet_columns(run.out.read(outputs.SWEEP_RESULTS)), aim, search.get("search"))
    return Page(
        title=run.out.name,
        version=raycap.__version__,
        stamp=stamp,
        corpus=locate(run.corpus.address)[1].rpartition("/")[2],
        synthetic=_is_phantoms(run.corpus),
        job=clipped(_URL.sub(r"://\1", text), _JOB_CHARACTERS),
        statistics=statistics(run.corpus),
        boards=[board for board in boards.values() if board],
        search=sweep,
        training=training,
        trained=trained,
        thresholds=thresholds,
        thresholded=thresholded,
        galleries=[gallery for task in TASKS if (gallery := gallery_of(run, task, boards[task]))],
        rejects=faults.rejected(run),
        failures=faults.failed(run),
        timings=timings_of(run),
    )


def _is_phantoms(corpus: Corpus) -> bool:
    named = all(key.startswith("phantom_") for split in corpus.splits.values() for key in split.ids)
    return named and bool(corpus.fs.exists(f"{locate(corpus.address)[1]}/{NOTICE}"))
