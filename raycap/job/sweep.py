"""Searches a job's `sweep` block, and then runs the winner."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raycap.errors import InputError, RaycapError, suggest
from raycap.files import Place
from raycap.job import space
from raycap.job.files import job_text, locate_setting, overridden
from raycap.job.graph import Graph, build_graph
from raycap.job.ledger import Ledger, results_table
from raycap.job.plan import Plan, make_plan, scored_splits, whole_job
from raycap.job.run import complete, describe, execute
from raycap.job.schema import Sweep, validate
from raycap.job.trials import Experiment, TrialSearch, run_trial
from raycap.job.workspace import JobSource, Workspace, corpus_of, default_out, job_document, open_workspace
from raycap.metrics.scoring import require_metrics
from raycap.progress import Progress
from raycap.steps.score import task_of
from raycap.store.results import result_for

RESULTS = "sweep/results.parquet"
BEST = "sweep/best.yaml"
_FIXED_FIELDS = ("format", "data", "sweep")
_SHOWN = 10


def sweep(
    job: JobSource,
    *,
    data: Place | None = None,
    out: Place | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Takes what `run` takes. Returns what `run` returns for the winner, and the search under `sweep`."""
    document, shown = job_document(job, data, overrides), Progress(progress)
    typed = validate(document)
    if (settings := typed.sweep) is None:
        raise InputError("The job has no `sweep` block.")
    document = {field: value for field, value in document.items() if field != "sweep"}
    graph = build_graph(typed)
    _check_space(document, settings)
    with open_workspace(
        out or default_out(job), corpus_of(typed, shown), address, shown, dry_run
    ) as workspace:
        experiment = _experiment(document, settings, graph, workspace)
        search = space.search_of(settings, cheap=False)
        listed = None if search == "optuna" else space.configurations(settings, search)
        count = settings.trials if listed is None else len(listed)
        summary = {
            "maximize": settings.maximize,
            "split": experiment.split,
            "search": search,
            "trials": count,
        }
        if dry_run:
            return describe(document, workspace) | {"sweep": summary}

        plan = experiment.plan({})
        ledger = _ledger(experiment, settings, search, plan)
        if missing := [number for number in range(count) if number not in ledger.outcomes]:
            execute(
                replace(plan, nodes=[node for node in plan.nodes if node.name not in experiment.varied]),
                workspace,
            )
            _run_trials(experiment, settings, listed, missing, ledger, workspace)
        ranked = ledger.ranked(count)
        workspace.out.write(RESULTS, results_table(ranked))
        if ranked[0].score is None:
            raise RaycapError(
                f"No trial of the sweep gave a score. The first: {ranked[0].error or 'stopped early'}"
            )
        winner = overridden(document, ranked[0].values)
        workspace.out.write(BEST, job_text(winner))
        summary |= {
            "searched": len(missing),
            "statuses": dict(Counter(outcome.status for outcome in ranked)),
            "best": [{"values": outcome.values, "score": outcome.score} for outcome in ranked[:_SHOWN]],
            "results": f"{workspace.out.address}/{RESULTS}",
            "job": f"{workspace.out.address}/{BEST}",
        }
        return complete(winner, workspace) | {"sweep": summary}


def _check_space(document: Mapping[str, Any], settings: Sweep) -> None:
    """Refuse a value that its setting cannot take, before any trial runs.

    A rule between several settings is left to the trials, where another swept value may satisfy it.
    """
    for path, dimension in settings.space.items():
        keys = locate_setting(document, path)
        if keys[0] in _FIXED_FIELDS:
            raise InputError(f"sweep.space.{path}: every trial must share the job's `{keys[0]}`.")
        for value in space.extremes(dimension):
            try:
                validate(overridden(document, {path: value}))
            except InputError as error:
                if len(settings.space) == 1 or ".".join(keys[:3]) in str(error):
                    raise InputError(f"sweep.space.{path} cannot be {value!r}. {error}") from None


def _experiment(
    document: Mapping[str, Any], settings: Sweep, graph: Graph, workspace: Workspace
) -> Experiment:
    step, _, metric = settings.maximize.rpartition(".")
    if step not in graph.scorers:
        raise InputError(
            "sweep.maximize is STEP.METRIC, for a step that yields concepts or captions. "
            + suggest(step or metric, graph.scorers)
        )
    node, corpus = graph.nodes[step], workspace.corpus
    choices = [split for split in scored_splits(node, corpus) if split != "test"]
    if not choices:
        raise InputError(
            f"A sweep chooses on validation images, and there are none with {task_of(node)} for '{step}'."
        )
    require_metrics([metric], task_of(node), corpus.splits[choices[-1]].manual is not None)

    paths = [locate_setting(document, path) for path in settings.space]
    swept = {keys[1] if keys[0] == "steps" and keys[1:] else None for keys in paths}
    lineage = {each.name.partition("[")[0] for each in node.lineage()}
    relinked = {field for keys in paths for field in keys[2:3]} & {
        field for each in node.lineage() for field, _, _ in each.step.links()
    }
    if not relinked and (idle := sorted(name for name in swept if name and name not in lineage)):
        raise InputError(f"sweep.space: the step '{idle[0]}' has no effect on {settings.maximize}.")
    varied = frozenset(
        name
        for name, each in graph.nodes.items()
        if None in swept or any(earlier.name.partition("[")[0] in swept for earlier in each.lineage())
    )
    return Experiment(document, step, metric, choices[-1], varied, workspace.prints, workspace.store)


def _ledger(experiment: Experiment, settings: Sweep, search: str, plan: Plan) -> Ledger:
    """More trials, or more at once, continue the same record. Any other change starts a new one."""
    graph = build_graph(plan.job)
    whole = make_plan(plan.job, graph, whole_job(graph, plan.corpus), experiment.prints, experiment.store)
    identity = settings.model_dump(exclude={"trials", "at_once"}) | {
        "order": list(settings.space),
        "search": search,
        "score": plan.nodes[-1].rows[experiment.split].key,
        # A swept input may name a step that the job as written does not use.
        "others": [each.rows[experiment.split].key for each in whole.nodes if experiment.split in each.rows],
    }
    return Ledger(result_for(experiment.store, "sweep", identity))


def _run_trials(
    experiment: Experiment,
    settings: Sweep,
    listed: Sequence[space.Values] | None,
    missing: list[int],
    ledger: Ledger,
    workspace: Workspace,
) -> None:
    plan, cluster = experiment.plan({}), workspace.runtime.cluster
    from raycap.engine.tune import Halving, run_trials

    if settings.asha and not experiment.trainers(plan):
        raise InputError("sweep.asha stops training early, and the sweep changes no step that trains.")
    varied = [node for node in plan.nodes if node.name in experiment.varied and node.step.needs()]
    placements = plan.placements(varied, cluster).values()
    # As many trials as could all be in their most demanding step together, so that none waits on another.
    room, most = (
        1,
        min(settings.at_once or len(missing), len(missing), int(sum(each.cpus for each in cluster.machines))),
    )
    while room < most and all(cluster.holds([placement] * (room + 1)) for placement in placements):
        room += 1
    finished = [(outcome.values, outcome.score) for _, outcome in sorted(ledger.outcomes.items())]
    source = space.Optimiser(settings, finished) if listed is None else listed
    halving = settings.asha and Halving(settings.asha.grace_epochs, settings.asha.reduction)
    workspace.progress.say(f"sweep: {len(missing):,} trials, {room} at once")
    with workspace.progress.meter("sweep", len(finished) + len(missing), "trials") as meter:
        meter.update(len(finished))
        run_trials(TrialSearch(source, iter(missing), ledger, meter), run_trial, experiment, room, 0, halving)
