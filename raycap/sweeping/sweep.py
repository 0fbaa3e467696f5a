"""Searches a job's `sweep` block, and then runs the winner."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

from raycap.api.dry_run import describe
from raycap.api.run import complete, execute
from raycap.engine.resources import Cluster, Placement
from raycap.errors import InputError, RaycapError
from raycap.files import Place
from raycap.job.executor import waiting_for
from raycap.job.outputs import SWEEP_BEST, SWEEP_RESULTS, SWEEP_SUMMARY
from raycap.job.plan import Plan
from raycap.job.run_folder import writing_to
from raycap.job.spec.files import job_text, overridden
from raycap.job.spec.schema import Sweep, validate
from raycap.job.workspace import JobSource, Workspace, corpus_of, default_out, job_document, open_workspace
from raycap.progress import Progress
from raycap.store.results import fingerprint, holding, result_for
from raycap.sweeping import in_memory, space
from raycap.sweeping.experiment import Experiment, experiment_of
from raycap.sweeping.ledger import Ledger, results_table
from raycap.sweeping.trials import TrialSearch, run_job

_SHOWN = 10
# Optuna learns only from finished blocks, so its blocks are small.
_OPTUNA_BLOCK = 16


def sweep(
    job: JobSource,
    *,
    data: Place | None = None,
    out: Place | None = None,
    store: Place | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Takes what `run` takes. Returns what `run` returns for the winner, and the search under `sweep`."""
    document, shown = job_document(job, data, overrides, store), Progress(progress)
    typed = validate(document)
    if (settings := typed.sweep) is None:
        raise InputError("The job has no `sweep` block.")
    space.require_within_limits(settings)
    document = {field: value for field, value in document.items() if field != "sweep"}
    out = out or default_out(job)
    with (
        writing_to(out, [document, settings.model_dump()], dry_run),
        open_workspace(out, corpus_of(typed, shown), address, shown, dry_run, typed.store) as workspace,
    ):
        experiment = experiment_of(document, settings, workspace.prints, workspace.store)
        search = space.search_of(settings, cheap=experiment.reach is not None)
        listed = None if search == "optuna" else space.configurations(settings, search)
        count = settings.trials if listed is None else len(listed)
        summary = {
            "maximize": settings.maximize,
            "split": experiment.split,
            "search": search,
            "trials": count,
            "in_memory": experiment.reach is not None,
        }
        if dry_run:
            return describe(document, workspace) | {"sweep": summary}

        plan = experiment.whole_plan()
        if settings.asha and not experiment.trainers(plan):
            raise InputError("sweep.asha stops training early, and the sweep changes no step that trains.")
        ledger = _ledger(experiment, settings, search, plan)
        workspace.usage.need({ledger.folder.name})
        if missing := ledger.missing(count):
            with holding([ledger.folder], waiting_for("sweep", workspace.runtime, shown)):
                if missing := ledger.missing(count):
                    _search(experiment, settings, plan, listed, missing, ledger, workspace)
        ranked = ledger.ranked(count)
        winner = None if ranked[0].score is None else overridden(document, ranked[0].values)
        table = results_table(ranked)
        workspace.out.write(SWEEP_RESULTS, table)
        digests = {"winner": winner and fingerprint(winner), "results": sha256(table).hexdigest()}
        workspace.out.write_record(SWEEP_SUMMARY, summary | digests | {"varied": sorted(experiment.varied)})
        if winner is None:
            raise RaycapError(
                f"No trial of the sweep gave a score. The first: {ranked[0].error or 'stopped early'}"
            )
        workspace.out.write(SWEEP_BEST, job_text(winner))
        summary |= {
            "searched": len(missing),
            "statuses": dict(Counter(outcome.status for outcome in ranked)),
            "best": [{"values": outcome.values, "score": outcome.score} for outcome in ranked[:_SHOWN]],
            "results": f"{workspace.out.address}/{SWEEP_RESULTS}",
            "job": f"{workspace.out.address}/{SWEEP_BEST}",
        }
        return complete(winner, workspace) | {"sweep": summary}


def _ledger(experiment: Experiment, settings: Sweep, search: str, plan: Plan) -> Ledger:
    """More trials, or more at once, continue the same record. Any other change starts a new one."""
    splits = [split for name, split in plan.corpus.splits.items() if name != "test"]
    identity = settings.model_dump(exclude={"trials", "at_once"}) | {
        "order": list(settings.space),
        "search": search,
        "outside": experiment.outside,
        "labels": [fingerprint([each.concepts, each.manual, each.captions]) for each in splits],
        "results": {node.name: sorted(node.keys) for node in plan.nodes},
    }
    return Ledger(result_for(experiment.store, "sweep", identity))


def _search(
    experiment: Experiment,
    settings: Sweep,
    plan: Plan,
    listed: Sequence[space.Values] | None,
    missing: list[int],
    ledger: Ledger,
    workspace: Workspace,
) -> None:
    cluster = workspace.runtime.cluster
    from raycap.engine.tune import Halving, run_trials
    from raycap.engine.tune_blocks import block_size

    most = min(settings.at_once or len(missing), len(missing), int(cluster.cpus))
    placed = plan.placements(experiment.trial_nodes(plan), cluster)
    if not settings.at_once and any(node.step.calls_endpoint() for node in placed):
        most = 1  # Each trial would use the endpoint's whole `concurrency`.
    at_once = _room(placed.values(), cluster, most)
    executor, _ = execute(
        replace(plan, nodes=[node for node in plan.nodes if node.name not in experiment.varied]), workspace
    )
    shared: Any = experiment
    trial: Any = partial(run_job, notes=workspace.usage.notes)
    block, cpus, gpus = 1, 0.0, 0.0
    if experiment.decodes_only(plan):
        cpus, gpus = max(each.cpus for each in placed.values()), max(each.gpus for each in placed.values())
        at_once = _room([Placement(1, cpus, gpus)], cluster, most)
        trial = partial(trial, in_place=True)
    if board := executor.reading(lambda: experiment.board(plan)):
        shared, trial, cpus, at_once = board, in_memory.score_block, 1, most
        block = min(block_size(len(missing), at_once), len(missing) if listed else _OPTUNA_BLOCK)

    finished = [(outcome.values, outcome.score) for _, outcome in sorted(ledger.outcomes.items())]
    source = space.Optimiser(settings, finished) if listed is None else listed
    halving = Halving(settings.asha.grace_epochs, settings.asha.reduction) if settings.asha else None
    workspace.progress.say(
        f"sweep: {len(missing):,} configurations, {block:,} in a trial, {at_once} trials at once"
    )
    with workspace.progress.meter("sweep", len(finished) + len(missing), "configurations") as meter:
        meter.update(len(finished))
        run_trials(
            TrialSearch(source, iter(missing), block, ledger, meter),
            trial,
            shared,
            at_once,
            cpus,
            halving,
            gpus,
        )


def _room(placements: Collection[Placement], cluster: Cluster, most: int) -> int:
    """As many trials as could all be in their most demanding step together, so that none waits on another."""
    room = 1
    while room < most and all(cluster.holds([placement] * (room + 1)) for placement in placements):
        room += 1
    return room
