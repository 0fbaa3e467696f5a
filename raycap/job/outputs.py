"""What a run leaves for people: submissions, predictions.parquet, metrics.json, rejects.csv and run.json."""

from collections.abc import Mapping, Sequence
from typing import Any

import raycap
from raycap.corpus import submissions
from raycap.corpus.corpus import Corpus
from raycap.job import cautions, flagging
from raycap.job.controls import Swept, controls_of, swept
from raycap.job.embeddings_table import write_embeddings
from raycap.job.evidence.figures import evidence_of, intervals_of
from raycap.job.evidence.patients import units_of, write_patients
from raycap.job.evidence.subgroups import Subgroups
from raycap.job.gathering import Gathered
from raycap.job.graph import TASKS, Graph
from raycap.job.own_code import digests_of, keep_source, outlines_of
from raycap.job.plan import Plan
from raycap.job.rejects import rejects_of
from raycap.job.run_folder import PREDICTED, PREDICTIONS, set_submissions_aside
from raycap.job.run_record import BY_PATIENT, PLACEHOLDERS, RUN, UNKNOWN_LABELS
from raycap.pieces import Each
from raycap.steps.core.contract import Node
from raycap.store.folder import Folder
from raycap.store.results import fingerprint

METRICS = "metrics.json"
REJECTS = "rejects.csv"
REPORT = "report.html"
SWEEP_RESULTS = "sweep/results.parquet"
SWEEP_BEST = "sweep/best.yaml"
SWEEP_SUMMARY = "sweep/summary.json"


def write_rejects(out: Folder, plan: Plan) -> int:
    rejects = rejects_of(plan.nodes)
    out.write(REJECTS, submissions.rejects_table((key, reason) for (_, key), reason in rejects.items()))
    return len(rejects)


def write_predictions(
    out: Folder, graph: Graph, corpus: Corpus, split: str, each: Each, all_probabilities: bool = False
) -> dict[str, Any]:
    """Writes the submissions and predictions.parquet, or else embeddings.parquet. Returns where they are.

    An earlier job's submissions, which would pass for this one's, are set aside.
    """
    if not graph.submitted or split not in corpus.splits:
        set_submissions_aside(out)
        nothing: dict[str, Any] = {"submissions": {}, "predictions": None, "warnings": []}
        if (embedded := graph.embedded) and split in embedded.rows:
            return nothing | {"embeddings": write_embeddings(out, embedded, split)}
        return nothing
    gathered, written = Gathered(graph, corpus, split, each, all_probabilities), {}
    for task in TASKS:
        name, content = f"{task}/submission.csv", task in graph.submitted and gathered.submission(task)
        if not content or (out.exists(name) and out.read(name, 0) != content):
            set_submissions_aside(out, (task,))
        if content:
            out.write(name, content)
            out.write(f"{task}/submission.zip", submissions.zipped(content))
            written[str(task)] = f"{out.address}/{name}"
    out.write(PREDICTIONS, gathered.predictions())
    ids = corpus.splits[split].ids
    warnings = list(cautions.of_submission(ids, gathered.uncaptioned, gathered.cut))
    outcome: dict[str, Any] = {"submissions": written, "predictions": f"{out.address}/{PREDICTIONS}"}
    if graph.familiar:
        outcome["unfamiliar"], chance = len(gathered.unfamiliar), graph.familiar.false_flags
        warnings += cautions.of_unfamiliar(gathered.unfamiliar, len(ids), chance, units_of(corpus))
    return outcome | {"warnings": warnings}


def thresholds_of(graph: Graph) -> dict[str, float | list[float]]:
    """Those that a step has found: one number, or one for each column of its scores."""
    fitted = {name: node.fit.facts for name, node in graph.nodes.items() if node.fitted}
    return {name: facts["threshold"] for name, facts in fitted.items() if "threshold" in facts}


def write_metrics(
    out: Folder, document: Mapping[str, Any], graph: Graph, corpus: Corpus, subgroups: Subgroups | None
) -> dict[str, Any]:
    sweep = out.read_record(SWEEP_SUMMARY) if out.exists(SWEEP_SUMMARY) else None
    has_won = sweep and sweep["winner"] == fingerprint(document)
    metrics = metrics_of(graph, corpus, swept(document, sweep if has_won else None), subgroups)
    write_patients(out, corpus)
    out.write_record(METRICS, metrics)
    return metrics


def metrics_of(
    graph: Graph,
    corpus: Corpus,
    sweep: Swept,
    subgroups: Subgroups | None,
    applied: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The submitted steps' scores by split. Under `steps` and `intervals` are those of every step.

    In an evaluation, `applied` is the metrics.json of the run that it applies.
    """
    steps, intervals = {}, {}
    for name, scorer in graph.scorers.items():
        steps[name] = {split: result.facts["metrics"] for split, result in scorer.rows.items()}
        intervals[name] = {split: intervals_of(scorer, corpus, split) for split in scorer.rows}
    metrics: dict[str, Any] = {}
    for node in graph.submitted.values():
        for split, values in steps[node.name].items():
            metrics.setdefault(split, {}).update(values)
    metrics |= {"submitted": {task: node.name for task, node in graph.submitted.items()}, "steps": steps}
    metrics |= {"intervals": intervals, "uses_gold": uses_gold(graph)}
    metrics |= controls_of(graph, corpus, sweep, (applied or {}).get("blind"))
    return metrics | evidence_of(graph, corpus, subgroups, by_label=applied is not None)


def uses_gold(graph: Graph) -> list[str]:
    """The scored steps that are built on the labels of the images that they predict."""
    return [name for name in graph.scorers if any(each.step.reveals for each in graph.nodes[name].lineage())]


def write_run(
    out: Folder, document: Mapping[str, Any], graph: Graph, plan: Plan, warnings: Sequence[str]
) -> None:
    """Names each step's results and models, which is all that `predict` needs."""
    steps = {node.name: _step_record(node, plan) for node in plan.nodes}
    record: dict[str, Any] = {
        "raycap": raycap.__version__,
        "job": dict(document),
        "steps": steps,
        "names": plan.corpus.names,
        "warnings": list(warnings),
        BY_PATIENT: True,
        PLACEHOLDERS: True,
        UNKNOWN_LABELS: True,
        **flagging.record_of(graph),
    }
    if plan.corpus.study_depth is not None:
        record["study_depth"] = plan.corpus.study_depth
    keep_source(out)
    out.write_record(RUN, record | ({"own_steps": own} if (own := outlines_of(plan.job)) else {}))


def write_predicted(out: Folder, run: Mapping[str, Any], plan: Plan, split: str) -> None:
    """Names the results that a finished run gave for new images, as the split `test`, for `read_rows`."""
    rows = {node.name: {"rows": {"test": node.rows[split].name}} for node in plan.nodes if split in node.rows}
    job = {"steps": run["job"]["steps"]}
    out.write_record(PREDICTED, {"job": job, "steps": rows, "own_steps": run.get("own_steps", {})})


def _step_record(node: Node, plan: Plan) -> dict[str, Any]:
    first = node.fitted or next(iter(node.rows.values()), None)
    identity = plan.identities[first.name] if first else {}
    contents = {part: identity[part] for part in ("models", "files") if identity.get(part)}
    optional = {"contents": contents, "code": digests_of(node)}
    return {
        "fit": node.fitted and node.fitted.name,
        "rows": {split: result.name for split, result in node.rows.items()},
        "models": {field: source.as_record() for field, source in node.models.items()},
    } | {name: value for name, value in optional.items() if value}
