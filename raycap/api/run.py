"""Runs or resumes a job."""

from collections.abc import Mapping
from typing import Any

from raycap.api.dry_run import describe
from raycap.api.given_tables import Table, job_with_data
from raycap.api.store_claims import note_new_place
from raycap.errors import InputError
from raycap.files import Place
from raycap.job import cautions, flagging, outputs
from raycap.job.evidence.subgroups import subgroups_of
from raycap.job.executor import Executor
from raycap.job.graph import build_graph
from raycap.job.plan import Plan
from raycap.job.run_folder import set_submissions_aside, writing_to
from raycap.job.spec.schema import validate
from raycap.job.workspace import JobSource, Workspace, corpus_of, default_out, open_workspace
from raycap.progress import Progress
from raycap.report.write import write_report
from raycap.store.usage import IMAGES
from raycap.tracking.track import track


def run(
    job: JobSource,
    *,
    data: Place | Table | None = None,
    out: Place | None = None,
    store: Place | None = None,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    dry_run: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Run a job file, or a mapping of the same form, and return what `raycap run --json` prints.

    `overrides` maps paths such as `captions.beams` to values. Runs with the same `store` share results.
    `data` may be an Arrow, pandas, Hugging Face or Ray Data table, or a mapping with one for each split.
    """
    out, shown = out or default_out(job), Progress(progress)
    with (
        job_with_data(job, data, overrides, store, out, address, keep=not dry_run) as document,
        writing_to(out, document, dry_run),
    ):
        build_graph(typed := validate(document))
        with open_workspace(out, corpus_of(typed, shown), address, shown, dry_run, typed.store) as workspace:
            document |= workspace.sharded(typed)
            workspace.tell_if_regrouped(typed)
            return describe(document, workspace) if dry_run else complete(document, workspace)


def complete(document: Mapping[str, Any], workspace: Workspace) -> dict[str, Any]:
    (graph, plan), out = workspace.planned(document, flags=True), workspace.out
    workspace.progress.warn(doubts := list(cautions.of_job(graph, plan.job.train_on == "all")))
    subgroups = subgroups_of(plan.job, workspace.corpus)
    executor, rejects = execute(plan, workspace)
    executor.reading(lambda: flagging.learn(graph, workspace.corpus, plan.job.false_flags))
    metrics = executor.reading(
        lambda: outputs.write_metrics(out, document, graph, workspace.corpus, subgroups)
    )
    written = executor.reading(
        lambda: outputs.write_predictions(out, graph, workspace.corpus, "test", executor.each)
    )
    of_scores = executor.reading(lambda: cautions.of_scores(plan.job, graph, workspace.prints, metrics))
    warnings = [*of_scores, *written["warnings"]]
    told = {*doubts, *cautions.of_splits(workspace.corpus, plan.job)}
    workspace.progress.warn(each for each in warnings if each not in told)
    outputs.write_run(out, document, graph, plan, of_scores)
    report = executor.reading(lambda: write_report(out, workspace.corpus, force=bool(executor.computed)))
    track(out, document, graph, metrics, workspace.progress)
    return {
        "out": out.address,
        "computed": executor.computed,
        "rejects": rejects,
        **written,
        "warnings": warnings,
        "thresholds": outputs.thresholds_of(graph),
        "metrics": metrics,
        **({"subgroups": metrics["subgroups"]} if "subgroups" in metrics else {}),
        "report": report,
    }


def execute(plan: Plan, workspace: Workspace) -> tuple[Executor, int]:
    """Returns the executor that ran, and the number of rejects. rejects.csv is written even on failure."""
    usage = workspace.usage
    executor = Executor(plan.sound(), workspace.runtime, workspace.progress, claim=usage.need_meanwhile)
    note_new_place(workspace.store, workspace.out)
    images = {IMAGES + each["images"] for each in plan.identities.values() if "images" in each}
    usage.need({key for node in plan.nodes for key in node.keys} & plan.identities.keys() | images)
    if any(map(plan.missing, plan.nodes)):
        set_submissions_aside(workspace.out)  # Now, because a job that is killed cannot do it later.
    try:
        executor.run()
    except InputError as error:
        if outputs.rejects_of(plan.nodes):
            outputs.write_rejects(workspace.out, plan)
            error.add_note(f"Unreadable images are listed in {workspace.out.address}/{outputs.REJECTS}")
        raise
    return executor, outputs.write_rejects(workspace.out, plan)
