"""Puts the sections together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from raycap.corpus.corpus import Corpus
from raycap.corpus.phantoms import NOTICE
from raycap.files import locate
from raycap.job import cautions, outputs
from raycap.job.evidence.patients import sizes_of, unit_of
from raycap.job.finished_run import Finished
from raycap.job.graph import TASKS
from raycap.job.own_code import recorded_job
from raycap.job.run_record import EVALUATED
from raycap.job.spec.report_settings import Report
from raycap.report.gather import curves, faults
from raycap.report.gather.examples import gallery_of, judged_of, mistakes_of
from raycap.report.gather.rerun import rerun_of
from raycap.report.gather.scores import board_of
from raycap.report.gather.timings import timings_of
from raycap.report.render.corpus import statistics
from raycap.report.render.evidence import beside_of, breakdowns_of, operating_points_of
from raycap.report.render.page import Page
from raycap.report.render.sweep import search_of
from raycap.store.shards import parquet_columns


def page_of(
    run: Finished,
    record: Mapping[str, Any],
    settings: Report,
    search: Mapping[str, Any] | None = None,
    stamp: str = "",
    ids: Sequence[str] = (),
) -> Page:
    """`record` is run.json. `search` describes the sweep that this job won. `ids` must have a picture."""
    metrics = run.out.read_record(outputs.METRICS)
    boards = {task: board_of(run, task, metrics) for task in TASKS}
    (training, trained), (thresholds, thresholded) = curves.training_of(run), curves.thresholds_of(run)
    sweep = None
    if search is not None:
        aim = f"{search['maximize']} on {search['split']}" if search else "the sweep's metric"
        sweep = search_of(parquet_columns(run.out.read(outputs.SWEEP_RESULTS)), aim, search.get("search"))
    judged, private = judged_of(run, boards), not settings.shareable
    concepts, words = mistakes_of(run, judged, "concepts"), mistakes_of(run, judged, "captions")
    mistakes = [each for each in (concepts, words) if each]
    taught = run.corpus.splits["train"].concepts if concepts and "train" in run.corpus.splits else None
    shown, evaluation = [board for board in boards.values() if board], record.get(EVALUATED)
    page = Page(
        title=run.out.name,
        stamp=stamp,
        corpus=locate(run.corpus.address)[1].rpartition("/")[2],
        synthetic=_is_phantoms(run.corpus),
        shareable=settings.shareable,
        warnings=record.get("warnings")
        or [*cautions.of_splits(run.corpus, recorded_job(record)), *cautions.of_metrics(metrics)],
        rerun=rerun_of(run.out, record),
        statistics=statistics(run.corpus, record["job"].get("train_on") == "all"),
        boards=shown,
        search=sweep,
        training=training,
        trained=trained,
        thresholds=thresholds,
        thresholded=thresholded,
        concepts=concepts,
        names=run.corpus.names,
        taught=Counter(chain.from_iterable(taught.values())) if taught else None,
        rankings=_rankings(metrics, concepts.split) if concepts else {},
        words=words,
        gallery=gallery_of(run, judged, mistakes, ids, settings.images) if private else None,
        rejects=faults.rejected(run),
        failures=faults.failed(run),
        timings=timings_of(run, with_fits=not evaluation),
        unit=unit_of(run.corpus),
        sizes=sizes_of(run.corpus),
        beside=beside_of(metrics, shown, evaluation["notes"]) if evaluation else None,
        divided=metrics.get("subgroups_of"),
        breakdowns=breakdowns_of(metrics, shown, settings.shareable),
        operating_points=operating_points_of(metrics, concepts.split, run.corpus.names) if concepts else None,
    )
    return page if private else _without_texts(page)


def _rankings(metrics: Mapping[str, Any], split: str) -> dict[str, Any]:
    labels = metrics.get("labels", {}).get(split, {})
    return labels if any(each["auroc"] is not None for each in labels.values()) else {}


def _without_texts(page: Page) -> Page:
    """Words come from captions, and the reason of a failure may quote an ID, a path or a caption."""
    return replace(
        page,
        words=None,
        search=page.search and page.search._replace(errors=[]),
        rejects=page.rejects._replace(reasons=[]),
        failures=[each._replace(reasons=[]) for each in page.failures],
    )


def _is_phantoms(corpus: Corpus) -> bool:
    named = all(key.startswith("phantom_") for split in corpus.splits.values() for key in split.ids)
    fs, folder = locate(corpus.address)
    return named and bool(fs.exists(f"{folder}/{NOTICE}"))
