"""Searches a job's `sweep` block, and then runs the winner."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from hashlib import sha256
from typing import Any

from raycap.api.dry_run import describe
from raycap.api.given_tables import Table, job_with_data
from raycap.api.run import complete
from raycap.corpus.submissions import MAX_CONCEPTS
from raycap.errors import InputError, RaycapError
from raycap.files import Place
from raycap.job.controls import swept
from raycap.job.execution.making import waiting_for
from raycap.job.outputs import SWEEP_BEST, SWEEP_RESULTS, SWEEP_SUMMARY
from raycap.job.plan import Plan
from raycap.job.run_folder import writing_to
from raycap.job.spec.files import job_text, overridden
from raycap.job.spec.schema import Sweep, validate
from raycap.job.workspace import JobSource, Workspace, corpus_of, default_out, open_workspace
from raycap.progress import Progress
from raycap.storage_retries import StorageError, hurried
from raycap.store.folder import Folder
from raycap.store.results import fingerprint, holding, result_for
from raycap.sweeping import space
from raycap.sweeping.experiment import Experiment, experiment_of
from raycap.sweeping.ledger import Ledger, Outcome, results_table
from raycap.sweeping.searcher import Searcher
from raycap.sweeping.standings import Standings, Watch, best_of


def sweep(
    job: JobSource,
    *,
    data: Place | Table | None = None,
    out: Place | None = None,
    store: Place | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
    watch: Watch | None = None,
) -> dict[str, Any]:
    """Takes what `run` takes. Returns what `run` returns for the winner, and the search under `sweep`.

    `watch` is called as trials end, with how many have `finished` and the `best` so far.
    """
    out = out or default_out(job)
    with job_with_data(job, data, overrides, store, out, address, keep=not dry_run) as document:
        return _sweep(document, out, address, dry_run, Progress(progress), watch)


def _sweep(
    document: dict[str, Any],
    out: Place,
    address: str | None,
    dry_run: bool,
    shown: Progress,
    watch: Watch | None,
) -> dict[str, Any]:
    typed = validate(document)
    if (settings := typed.sweep) is None:
        raise InputError("The job has no `sweep` block.")
    space.require_within_limits(settings)
    document = {field: value for field, value in document.items() if field != "sweep"}
    with (
        writing_to(out, [document, settings.model_dump()], dry_run),
        open_workspace(out, corpus_of(typed, shown), address, shown, dry_run, typed.store) as workspace,
    ):
        document |= workspace.sharded(typed)
        workspace.tell_if_regrouped(typed)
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
        searcher, ledger = (
            Searcher(experiment, settings, plan, workspace),
            _ledger(experiment, settings, search, plan),
        )
        workspace.usage.need({ledger.folder.name})
        missing = ledger.missing(count)
        if ledger.ignored_cap and experiment.reach and searcher.board and searcher.board.may_pass_cap:
            ledger = _ledger(experiment, settings, search, plan, cap=MAX_CONCEPTS)
            workspace.usage.need({ledger.folder.name})
            missing = ledger.missing(count)
        varied = {"varied": sorted(experiment.varied)}
        if missing:
            with holding([ledger.folder], waiting_for("sweep", workspace.runtime, shown)):
                if missing := ledger.missing(count):
                    try:
                        searcher.search(listed, missing, ledger, Standings(summary, watch))
                    except BaseException:
                        _leave_table(workspace, ledger.ranked(count), summary | varied)
                        raise
        ranked = ledger.ranked(count)
        marked = document | {"swept": swept(document, summary | varied)}
        winner = None if ranked[0].score is None else overridden(marked, ranked[0].values)
        _write_table(workspace.out, ranked, summary | varied, winner)
        if winner is None:
            raise RaycapError(
                f"No trial of the sweep gave a score. The first: {ranked[0].error or 'stopped early'}"
            )
        workspace.out.write(SWEEP_BEST, job_text(winner))
        summary |= {
            "searched": len(missing),
            "statuses": dict(Counter(outcome.status for outcome in ranked)),
            "best": best_of(ranked),
            "results": f"{workspace.out.address}/{SWEEP_RESULTS}",
            "job": f"{workspace.out.address}/{SWEEP_BEST}",
        }
        return complete(winner, workspace) | {"sweep": summary}


def _write_table(
    out: Folder, ranked: list[Outcome], summary: dict[str, Any], winner: Mapping[str, Any] | None = None
) -> None:
    out.write(SWEEP_RESULTS, table := results_table(ranked))
    digests = {"winner": winner and fingerprint(winner), "results": sha256(table).hexdigest()}
    out.write_record(SWEEP_SUMMARY, summary | digests)


def _leave_table(workspace: Workspace, ranked: list[Outcome], summary: dict[str, Any]) -> None:
    """For a sweep that ends early, and so has no winner."""
    if not ranked:
        return
    with hurried(), suppress(StorageError):
        _write_table(workspace.out, ranked, summary)
        workspace.progress.say(
            f"The sweep ended after {len(ranked):,} of {summary['trials']:,} configurations. "
            f"Their results are in {workspace.out.address}/{SWEEP_RESULTS}"
        )


def _ledger(experiment: Experiment, settings: Sweep, search: str, plan: Plan, **more: Any) -> Ledger:
    """More trials, or more at once, continue the same record. Any other change starts a new one."""
    splits = [split for name, split in plan.corpus.splits.items() if name != "test"]
    identity = settings.model_dump(exclude={"trials", "at_once"}) | {
        "order": list(settings.space),
        "search": search,
        "outside": experiment.outside,
        "labels": [fingerprint([each.concepts, each.manual, each.captions]) for each in splits],
        "results": {node.name: sorted(node.keys) for node in plan.nodes},
    }
    return Ledger(result_for(experiment.store, "sweep", identity | more))
