"""Applies a finished run to new images."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from raycap.api.given_tables import Table, as_place, is_table
from raycap.api.pinning import pin, require_same_models
from raycap.api.run import execute
from raycap.api.speed_settings import with_speed_settings
from raycap.corpus.layouts.discover import NEW, Studies
from raycap.corpus.tables.columns import USUAL
from raycap.errors import InputError
from raycap.files import Place
from raycap.job import outputs
from raycap.job.executor import Executor
from raycap.job.flagging import add_flag
from raycap.job.graph import Graph, build_graph
from raycap.job.new_images import new_images, places_of
from raycap.job.own_code import recorded_job, require_same_code
from raycap.job.plan import make_plan
from raycap.job.predictions import add_probabilities
from raycap.job.rejects import rejects_of, require_few
from raycap.job.run_folder import writing_to
from raycap.job.run_record import EVALUATION, RUN, read_run
from raycap.job.spec.files import overridden
from raycap.job.spec.schema import Job
from raycap.job.workspace import Workspace, open_workspace
from raycap.plugins.loading import read_anew
from raycap.progress import Progress
from raycap.steps.core.contract import Node
from raycap.steps.core.own_patient import knows_patients
from raycap.store.folder import Folder


def predict(
    run: Place,
    images: Place | Sequence[Place] | Table,
    *,
    out: Place,
    overrides: Mapping[str, Any] | None = None,
    address: str | None = None,
    device: str = "auto",
    all_probabilities: bool = False,
    progress: bool = True,
) -> dict[str, Any]:
    """Write concepts, captions and rejects for image files, folders, zips or a table. It needs no corpus.

    `overrides` may set what only affects speed, such as `scores.resources.workers`, and `max_rejects`.
    With more unreadable images than that, it raises `InputError` after it has written the others' rows.
    `all_probabilities` keeps every label's probability even if the model has over 100 labels.
    """
    if address and "://" in address:
        raise InputError(
            f"--address takes a cluster's HOST:PORT, or `auto` on one of its nodes, not {address}. From "
            "another machine, use `raycap submit RUN --predict IMAGES --out DIR --address URL`."
        )
    finished = Folder(run)
    if Folder(out).exists(RUN):
        raise InputError(f"{out} holds a run, whose submissions would be overwritten. Choose another --out.")
    if Folder(out).exists(EVALUATION):
        raise InputError(f"{out} holds an evaluation, which would be overwritten. Choose another --out.")
    columns = recorded_job(record_of(finished)).columns if is_table(images) else USUAL
    with (
        as_place(images, out, columns, address, keep=False) as given,
        writing_to(out, [finished.address, *(places := places_of(given))]),
    ):
        record = record_of(finished)
        job, graph = pinned_job(finished, record, device, overrides)
        shown = Progress(progress)
        outcome = _predict(tolerant(job), graph, record, places, out, address, shown, all_probabilities)
        reasons = list(rejects_of(graph.nodes.values()).values())
    # Outside `writing_to`, which would set the submissions aside.
    try:
        require_few(NEW, outcome["images"], reasons, job.max_rejects)
    except InputError as error:
        error.add_note(f"The other images' predictions are in {outcome['out']}, beside {outputs.REJECTS}.")
        raise
    return outcome


def tolerant(job: Job) -> Job:
    """The job, which then goes on however many images are unreadable, unless all are."""
    return job.model_copy(update={"max_rejects": 1})


def _predict(
    job: Job,
    graph: Graph,
    record: Mapping[str, Any],
    images: Sequence[Place],
    out: Place,
    address: str | None,
    shown: Progress,
    all_probabilities: bool = False,
) -> dict[str, Any]:
    studies = Studies(job.columns, record["study_depth"]) if "study_depth" in record else None
    needed = [each for node in graph.outputs for each in node.lineage()]
    is_asked = any(knows_patients(each) or each.step.text_fields(each) for each in needed)
    corpus = replace(
        new_images(images, shown, studies, job.columns if is_asked else None), names=record.get("names", {})
    )
    with open_workspace(out, corpus, address, shown) as workspace:
        return apply_pinned(job, graph, record, workspace, NEW, all_probabilities)[1]


def apply_pinned(
    job: Job,
    graph: Graph,
    record: Mapping[str, Any],
    workspace: Workspace,
    split: str,
    all_probabilities: bool = False,
    scorers: Sequence[Node] = (),
) -> tuple[Executor, dict[str, Any]]:
    """Predicts one split, and writes the predictions. Returns the executor and the command's outcome."""
    out, corpus = workspace.out, workspace.corpus
    workspace.runtime.libraries = ["data"]
    job = job.model_copy(update=workspace.sharded(job))
    wanted = (
        *graph.outputs,
        *add_probabilities(graph, all_probabilities),
        *add_flag(graph, record),
        *scorers,
    )
    targets = {node: [split] for node in wanted}
    plan = make_plan(job, graph, targets, workspace.prints, workspace.store)
    # Scoring ranks the images by every label's score.
    plan.let_pass(targets, ("pixels", "tokens") if scorers else ("pixels", "scores", "tokens"))
    executor, rejects = execute(plan, workspace)
    written = executor.reading(
        partial(outputs.write_predictions, out, graph, corpus, split, executor.each, all_probabilities)
    )
    outputs.write_predicted(out, record, plan, split)
    workspace.progress.warn(written["warnings"])
    return executor, {
        "out": out.address,
        "images": len(corpus.splits[split].ids),
        "rejects": rejects,
        "without_pixels": len(corpus.without_pixels),
        **written,
    }


def pinned_job(
    finished: Folder, record: Mapping[str, Any], device: str, overrides: Mapping[str, Any] | None = None
) -> tuple[Job, Graph]:
    """The run's job and graph, in which all that the submitted steps need has the run's models and fits."""
    if not (submitted := outline_of(record).outputs):
        raise InputError(
            f"The job of {finished.address} has no step that yields concepts, captions or embeddings."
        )
    job = job_of(finished, record, device, submitted, overrides=overrides)
    graph = build_graph(job, checked=False)
    needed = dict.fromkeys(each for target in graph.outputs for each in target.lineage())
    pin(finished, record, needed)
    require_same_models(finished, record, needed)
    return job, graph


def record_of(run: Folder) -> dict[str, Any]:
    if not run.exists(RUN):
        raise InputError(f"{run.address} is not a finished run: it has no {RUN}.")
    return read_run(run)


def outline_of(record: Mapping[str, Any]) -> Graph:
    """The run's graph, for which none of the user's code is imported."""
    return build_graph(recorded_job(record), checked=False)


def job_of(
    run: Folder,
    record: Mapping[str, Any],
    device: str,
    wanted: Iterable[Node],
    added: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> Job:
    """The run's job, with some `added` steps, as it applies to other images on another cluster.

    The user's code is imported only as far as the `wanted` nodes of the outline need it.
    """
    read_anew()
    require_same_code(run, record, needed := [each for node in wanted for each in node.lineage()])
    # The run's own resources suited the cluster that trained it, which need not be this one.
    steps = {
        name: {field: value for field, value in step.items() if field != "resources"}
        for name, step in {**record["job"]["steps"], **(added or {})}.items()
    }
    document = overridden(record["job"], {"steps": steps, "device": device})
    job = recorded_job(record, document, imported := {node.step_name for node in needed})
    return recorded_job(record, with_speed_settings(document, job, overrides), imported) if overrides else job
