"""`raycap.evaluate`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import raycap
from raycap.api.given_tables import Table, as_place
from raycap.api.predict import apply_pinned, pinned_job, record_of
from raycap.corpus.checks.describe import table_warnings
from raycap.corpus.corpus import Corpus
from raycap.corpus.tables.columns import Columns, MissingColumn
from raycap.errors import InputError
from raycap.evaluating import label_names, overlap
from raycap.files import Place
from raycap.files import address as address_of
from raycap.job import cautions, outputs
from raycap.job.evidence.other_corpus import TEST, other_corpus, relabelled
from raycap.job.evidence.patients import SIZES, units_of, write_patients
from raycap.job.evidence.subgroups import Groups, Subgroups, subgroups_of
from raycap.job.graph import Graph
from raycap.job.label_cautions import of_labels
from raycap.job.own_code import recorded_job
from raycap.job.plan import Plan
from raycap.job.run_folder import writing_to
from raycap.job.run_record import BY_PATIENT, EVALUATED, EVALUATION, RUN, UNKNOWN_LABELS
from raycap.job.spec.schema import Job
from raycap.job.workspace import Workspace, open_workspace, store_of
from raycap.metrics.registry import PROFILES, metric_named
from raycap.pretrained import Source
from raycap.progress import Progress
from raycap.report.write import write_report
from raycap.store.folder import Folder


def evaluate(
    run: Place,
    *,
    data: Place | Table,
    out: Place,
    by: Sequence[str] | None = None,
    split: str | None = None,
    labels: Mapping[str, str] | None = None,
    ignore_labels: Sequence[str] = (),
    columns: Mapping[str, Any] | None = None,
    metrics: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    device: str = "auto",
    all_probabilities: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Score a finished run on a labelled corpus, and return what `raycap evaluate --json` prints.

    The run's models and thresholds are used as they are. All of `data` is the test split, unless `split`
    names a part of it. `by` names the columns or DICOM headers whose subgroups are scored.
    `labels` maps the corpus's labels to the run's, and `ignore_labels` are not scored. `columns` and
    `metrics` are as in a job, and take the place of the run's. The others are as in `predict`.
    """
    if address and "://" in address:
        raise InputError(
            f"--address takes a cluster's HOST:PORT, or `auto` on one of its nodes, not {address}."
        )
    if Folder(out).exists(RUN):
        raise InputError(f"{out} holds a run, whose results would be overwritten. Choose another --out.")
    finished, shown = Folder(run), Progress(progress)
    record = record_of(finished)
    named = {role: name for role, name in (columns or {}).items() if role == "image"}
    with as_place(data, out, Columns(**named), address) as place:
        record = _with_job(_on_corpus(record, address_of(place)), **_metrics(metrics))
        record, corpus = _opened(record, split, columns or {}, shown)
        record, subgroups = _with_subgroups(record, corpus, [by] if isinstance(by, str) else by, shown)
        job, whole = pinned_job(finished, record, device, overrides)
        graph = _scored_part(whole, record, corpus)
        _check_metrics(graph, job.metrics if metrics else [])
        match, names = _matched(graph, corpus, record, labels or {}, ignore_labels), record.get("names", {})
        notes = [*label_names.notes_on(match, corpus.names | names), *_unscored(graph, corpus)]
        corpus = relabelled(corpus, match, names)
        for note in (*corpus.notes, *notes):
            shown.say(f"Note: {note}")
        shown.warn(table_warnings(corpus))
        about = {
            "run": finished.address,
            "store": store_of(finished, record["job"]).address,
            "split": split,
            "labels": match,
            "notes": notes,
            "options": _options(
                split, record["job"]["subgroups"], labels or {}, ignore_labels, columns or {}, metrics
            ),
        }
        with (
            writing_to(out, [record["job"], about]),
            open_workspace(out, corpus, address, shown) as workspace,
        ):
            return _evaluate(finished, record, job, graph, workspace, subgroups, about, all_probabilities)


def _evaluate(
    finished: Folder,
    record: Mapping[str, Any],
    job: Job,
    graph: Graph,
    workspace: Workspace,
    subgroups: Subgroups | None,
    about: Mapping[str, Any],
    all_probabilities: bool,
) -> dict[str, Any]:
    out, corpus = workspace.out, workspace.corpus
    scorers = [
        graph.scorers[node.name] for node in graph.submitted.values() if corpus.splits[TEST].labels(node.task)
    ]
    executor, outcome = apply_pinned(job, graph, record, workspace, TEST, all_probabilities, scorers)
    theirs = finished.read_record(outputs.METRICS) if finished.exists(outputs.METRICS) else {}
    seen = overlap.write_overlap(finished, recorded := record_of(finished), graph, workspace)
    metrics = executor.reading(lambda: outputs.metrics_of(graph, corpus, {}, subgroups, theirs))
    metrics |= {"run": _own_scores(finished, theirs), "label_names": about["labels"], "overlap": seen}
    if graph.familiar:
        metrics["unfamiliar"] = {"images": outcome["unfamiliar"], "false_flags": graph.familiar.false_flags}
    write_patients(out, corpus)
    out.write_record(outputs.METRICS, metrics)
    doubts = [
        *overlap.warnings_of(seen, outcome["images"], units_of(corpus)),
        *_of_unit(recorded, corpus),
        *executor.reading(lambda: [*of_labels(graph, corpus), *cautions.of_rows(graph)]),
        *cautions.of_metrics(metrics),
    ]
    workspace.progress.warn(doubts)
    out.write_record(EVALUATION, _record(record, executor.plan, doubts) | {EVALUATED: about})
    return outcome | {
        "computed": executor.computed,
        "warnings": [*doubts, *outcome["warnings"]],
        "thresholds": outputs.thresholds_of(graph),
        "metrics": metrics,
        "subgroups": metrics.get("subgroups", {}),
        "report": executor.reading(lambda: write_report(out, corpus, force=bool(executor.computed))),
    }


def _record(record: Mapping[str, Any], plan: Plan, warnings: Sequence[str]) -> dict[str, Any]:
    """The run's record, with the results and the corpus of this evaluation."""
    steps = {
        node.name: record["steps"].get(node.name, {})
        | {
            "rows": {split: result.name for split, result in node.rows.items()},
            "models": {field: source.as_record() for field, source in node.models.items()},
        }
        for node in plan.nodes
    }
    job = {field: value for field, value in record["job"].items() if field not in ("store", "tracking")}
    kept = {key: value for key, value in record.items() if key not in ("exported", "study_depth")}
    depth = {} if plan.corpus.study_depth is None else {"study_depth": plan.corpus.study_depth}
    return {
        **kept,
        **depth,
        "raycap": raycap.__version__,
        "job": job | {"shard_size": plan.job.shard_size},
        "steps": steps,
        "names": record.get("names", {}),
        "warnings": list(warnings),
    }


def _options(
    split: str | None,
    by: Sequence[str],
    labels: Mapping[str, str],
    ignored: Sequence[str],
    columns: Mapping[str, Any],
    metrics: Sequence[str] | None,
) -> list[str]:
    """As the command takes them, for the report."""

    def text(value: Any) -> str:
        return ",".join(value) if isinstance(value, list | tuple) else str(value)

    given = {
        "--split": [split] if split else [],
        "--by": by,
        "--label": [f"{theirs}={ours}" for theirs, ours in labels.items()],
        "--ignore-label": ignored,
        "--column": [f"{role}={text(name)}" for role, name in columns.items()],
        "--metrics": [text(metrics)] if metrics else [],
    }
    return [word for option, values in given.items() for value in values for word in (option, value)]


def _with_job(record: Mapping[str, Any], **changed: Any) -> dict[str, Any]:
    return {**record, "job": record["job"] | changed}


def _on_corpus(record: Mapping[str, Any], data: str) -> dict[str, Any]:
    """An older run reads its own corpus as it did then, and any other by today's rules."""
    rules = {} if record["job"].get("data") == data else {BY_PATIENT: True, UNKNOWN_LABELS: True}
    return _with_job({**record, **rules}, data=data, score_on=[TEST])


def _metrics(names: Sequence[str] | None) -> dict[str, list[str]]:
    if names is None:
        return {}
    listed = [names] if isinstance(names, str) else list(names)
    for name in set(listed) - PROFILES.keys():
        metric_named(name)
    return {"metrics": listed}


def _check_metrics(graph: Graph, asked: Sequence[str]) -> None:
    for name in asked:
        if (task := "captions" if name in PROFILES else metric_named(name).task) not in graph.submitted:
            raise InputError(f"{name} scores {task}, and the run predicts none. Take it out of --metrics.")


def _opened(
    record: Mapping[str, Any], split: str | None, given: Mapping[str, Any], shown: Progress
) -> tuple[dict[str, Any], Corpus]:
    """By the run's column names, as far as this corpus has them. The others are found by the usual names."""
    inherited = {role: name for role, name in record["job"].get("columns", {}).items() if role not in given}
    if split is None:
        inherited.pop("split", None)
    while True:
        record = _with_job(record, columns=inherited | dict(given))
        try:
            return record, other_corpus(recorded_job(record), split, shown, BY_PATIENT in record)
        except MissingColumn as error:
            if error.role not in inherited:
                raise
            del inherited[error.role]


def _with_subgroups(
    record: Mapping[str, Any], corpus: Corpus, by: Sequence[str] | None, shown: Progress
) -> tuple[dict[str, Any], Subgroups | None]:
    """Without `by`, they are those of the run's job that this corpus has."""
    columns: dict[str, Groups] = {}
    for name in record["job"].get("subgroups", ()) if by is None else by:
        try:
            found = subgroups_of(recorded_job(_with_job(record, subgroups=[name])), corpus)
            columns |= found.columns if found else {}
        except InputError as error:
            if by is not None:
                raise
            shown.say(f"Note: there are no subgroups by {name}. {error}")
    return _with_job(record, subgroups=list(columns)), Subgroups(TEST, columns) if columns else None


def _scored_part(graph: Graph, record: Mapping[str, Any], corpus: Corpus) -> Graph:
    """The submitted steps, what they need, and their scorers, whose models are the run's too."""
    if not any(map(corpus.splits[TEST].labels, graph.submitted)):
        tasks = " and ".join(graph.submitted) or "no concepts or captions"
        lack = f"The run predicts {tasks}, and {corpus.address} has none to score them by."
        advice = "Name their columns with --column. For images with no labels, use `raycap predict`."
        raise InputError(" ".join([lack, advice, *corpus.notes]))
    scorers = [graph.scorers[node.name] for node in graph.submitted.values()]
    for scorer in scorers:
        scorer.step.check(scorer)
        with suppress(KeyError):
            models = record["steps"][scorer.name]["models"]
            scorer.models = {field: Source.of_record(models[field]) for field in scorer.step.model_names()}
    # Labels with names are scored one by one, even if the run knows them as CUIs.
    if corpus.named_labels and (tagger := graph.submitted.get("concepts")):
        scorer = graph.scorers[tagger.name]
        scorer.step = scorer.step.model_copy(update={"by_label": True})
    return graph.only({each.name for scorer in scorers for each in scorer.lineage()})


def _unscored(graph: Graph, corpus: Corpus) -> list[str]:
    return [
        f"The corpus has no {task}, so the run's are not scored. If it has them, give --column {task}=NAME."
        for task in graph.submitted
        if not corpus.splits[TEST].labels(task)
    ]


def _matched(
    graph: Graph, corpus: Corpus, record: Mapping[str, Any], given: Mapping[str, str], ignored: Sequence[str]
) -> dict[str, Any]:
    tagger = graph.submitted.get("concepts")
    if not tagger or not corpus.splits[TEST].concepts:
        if given or ignored:
            lacking = "The corpus has" if tagger else "The run predicts"
            raise InputError(f"{lacking} no labels, so there are none to rename or to ignore.")
        return {"renamed": {}, "only_in_corpus": [], "only_in_run": [], "left_out": [], "unknown": []}
    fits = (node.fit.facts for node in tagger.lineage() if node.fitted and node.step.learns == "concepts")
    predicted = {label for facts in fits for label in facts.get("vocabulary", ())}
    return label_names.match_labels(corpus, predicted, record.get("names", {}), given, ignored)


def _own_scores(finished: Folder, metrics: Mapping[str, Any]) -> dict[str, Any]:
    """The submitted steps' scores on the run's own test split, or else on its last scored one."""
    split = next((name for name in (TEST, "dev", "valid") if metrics.get(name)), None)
    steps = metrics.get("submitted", {}).values()
    return {
        "name": finished.name,
        "split": split,
        "size": metrics.get(SIZES, {}).get(split),
        "scores": metrics.get(split or "", {}),
        "intervals": {
            name: interval
            for step in steps
            for name, interval in metrics.get("intervals", {}).get(step, {}).get(split, {}).items()
        },
        "labels": metrics.get("labels", {}).get(split, {}),
    }


def _of_unit(record: Mapping[str, Any], corpus: Corpus) -> list[str]:
    if ("study_depth" in record) == (corpus.study_depth is not None):
        return []
    if corpus.study_depth is None:
        return [
            "The run was trained on studies, and this corpus is scored image by image. If a column names its "
            "studies, give it as --column study=NAME."
        ]
    return ["The run was trained on single images, and this corpus is scored study by study."]
