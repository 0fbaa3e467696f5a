"""Explains a finished run's test images, or new ones, as pictures and JSON."""

import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from raycap.api.explanation_files import write_explanations
from raycap.api.pinning import pin, require_same_models
from raycap.api.predict import job_of, new_images, outline_of, record_of, tolerant
from raycap.api.run import execute
from raycap.corpus.corpus import Corpus, Split
from raycap.corpus.extra.study_text import text_of
from raycap.corpus.layouts.discover import NEW
from raycap.errors import InputError, sample, suggest
from raycap.files import Place, is_local, locate
from raycap.job.fingerprints import Fingerprints
from raycap.job.graph import Graph, build_graph
from raycap.job.plan import Plan, make_plan
from raycap.job.run_record import BY_PATIENT, RUN
from raycap.job.spec.schema import Job
from raycap.job.workspace import corpus_of, open_workspace, store_of
from raycap.progress import Progress
from raycap.steps.captions.caption import Caption
from raycap.steps.captions.vision_tokens import is_vlm
from raycap.steps.concepts.tag import Tag
from raycap.steps.concepts.train_tagger import CnnTraining
from raycap.steps.core.contract import Node
from raycap.store.digests import Digests
from raycap.store.folder import Folder

_READ = ("explanations", "captions")
"""The stored rows that drawing needs. Pixels and tokens are large, and may have been deleted."""


def explain_run(
    run: Place,
    images: Place | None = None,
    *,
    out: Place,
    ids: Sequence[str] = (),
    limit: int | None = None,
    step: str | None = None,
    address: str | None = None,
    device: str = "auto",
    progress: bool = True,
) -> dict[str, Any]:
    """Write each image's boxes, heat maps and JSON to `out`. Without `images`, the run's test images.

    `step` names one of the job's explanation steps: by default the last. If the job has none, its submitted
    predictions are explained with its own models. Nothing is written to the run's folder.
    """
    finished, target, shown = Folder(run), Folder(out), Progress(progress)
    record = record_of(finished)
    outline = outline_of(record)
    name, added = _own_step(outline, step), {}
    wanted = outline.submitted.values() if name is None else [outline.nodes[name]]
    job = job_of(finished, record, device, wanted)
    if name is None:
        name = "explain"
        while name in job.steps:
            name += "_"
        added = {name: _default_step(build_graph(job, checked=False))}
        job = job_of(finished, record, device, wanted, added)
    behind = build_graph(job, checked=False).nodes[name].lineage()
    fields = sorted({field for node in behind if node.step.applies for field in node.step.text_fields(node)})
    if images is None:
        corpus, split = _run_corpus(job, record), "test"
    else:
        asks = fields or any(step.avoids_own_patient for step in job.steps.values())
        corpus, split = new_images(images, shown, patients=job.columns if asks else None), NEW
        corpus.names = _names(record, job) if added else {}
    _require_apart(target, corpus, images)
    chosen = _chosen(corpus.split(split), ids, limit)
    chosen.text = text_of(corpus, split, fields)

    def planned(split: str, prints: Fingerprints, store: Folder) -> Plan:
        graph = build_graph(job, checked=False)
        pin(finished, record, [node for node in graph.nodes[name].lineage() if node.name not in added])
        return make_plan(tolerant(job), graph, {graph.nodes[name]: [split]}, prints, store).sound()

    if images is None and not added:
        store = store_of(finished, record["job"])
        plan = planned(split, Fingerprints(corpus, Digests(store, remember=False)), store)
        if not any(plan.missing(node) for node in plan.nodes if node.step.yields in _READ):
            return write_explanations(target, plan, split, chosen.ids)
    with open_workspace(out, replace(corpus, splits={NEW: chosen}), address, shown) as workspace:
        plan = planned(NEW, workspace.prints, workspace.store)
        require_same_models(finished, record, [node for node in plan.nodes if node.name not in added])
        executor, _ = execute(plan, workspace)
        return executor.reading(lambda: write_explanations(target, plan, NEW, chosen.ids))


def _own_step(graph: Graph, given: str | None) -> str | None:
    """The job's own step that explains, if it has one."""
    own = [name for name, node in graph.nodes.items() if node.step.yields == "explanations"]
    if given is not None and given not in own:
        raise InputError(f"The job has no step '{given}' that yields explanations. {suggest(given, own)}")
    return given or next(reversed(own), None)


def _default_step(graph: Graph) -> dict[str, Any]:
    """The submitted predictions, with the tagger and the captioner that are nearest to them."""
    behind = [node for target in graph.submitted.values() for node in target.lineage()]

    def nearest(fits: Callable[[Node], bool]) -> Node | None:
        return next(filter(fits, reversed(behind)), None)

    inputs: dict[str, Node] = {str(task): node for task, node in graph.submitted.items()}
    if writer := nearest(lambda node: isinstance(node.step, Caption) and not is_vlm(node.input("features"))):
        tokens = writer.input("features")
        inputs |= {"captioner": writer.input("model"), "features": tokens, "images": tokens.input("images")}
    if tag := nearest(
        lambda node: isinstance(node.step, Tag) and isinstance(node.input("model").step, CnnTraining)
    ):
        inputs |= {"tagger": tag.input("model"), "images": tag.input("images")}
    if "images" not in inputs:
        raise InputError(
            "The run's predictions come from no CNN tagger and no InstructBLIP, so no model can explain "
            "them. Add an explain_vlm step to the job, and run it again."
        )
    return {"use": "explain"} | {field: node.name for field, node in inputs.items()}


def _run_corpus(job: Job, record: Mapping[str, Any]) -> Corpus:
    try:
        corpus = corpus_of(job, Progress(False), BY_PATIENT in record)
        corpus.split("test")
    except InputError as error:
        raise InputError(
            f"The run's test images cannot be found. {error} Give a folder of images instead."
        ) from None
    return corpus


def _names(record: Mapping[str, Any], job: Job) -> dict[str, str]:
    """For a job with no step that keeps them: from run.json, or from the corpus if it is still there."""
    if "names" in record:
        return dict(record["names"])
    try:
        return corpus_of(job, Progress(False)).names
    except InputError:
        return {}


def _chosen(split: Split, ids: Sequence[str], limit: int | None) -> Split:
    if limit is not None and limit < 1:
        raise InputError("--limit must be at least 1.")
    if isinstance(ids, str):
        ids = [ids]
    known = set(split.ids)
    if unknown := [key for key in ids if key not in known]:
        raise InputError(f"No image has the ID {sample(unknown)}.")
    keys = list(dict.fromkeys(ids or split.ids))[:limit]

    def part(table: Mapping[str, Any] | None) -> dict[str, Any]:
        return {key: table[key] for key in keys if key in table} if table else {}

    # The labels are for steps that are marked as reading them.
    labels = part(split.concepts) or None, None, part(split.captions) or None
    return Split(keys, part(split.files), *labels, patients=part(split.patients) or None)


def _require_apart(out: Folder, corpus: Corpus, images: Place | None) -> None:
    """ID.png would overwrite an image, or pass for one the next time that its folder is read."""
    out.require_no_file()
    if out.exists(RUN):
        raise InputError(f"{out.address} holds a run. Choose another --out, such as a folder inside it.")
    if type(out.fs) is not type(corpus.fs):
        return
    real: Callable[[str], str] = os.path.realpath if is_local(out.fs) else str
    folders = {
        posixpath.dirname(file.path)
        for split in corpus.splits.values()
        for file in split.files.values()
        if not file.inside
    }
    for folder in folders | ({locate(images)[1]} if images is not None else set()):
        if f"{real(out.path)}/".startswith(f"{real(folder)}/"):
            raise InputError(f"{out.address} is among the images. Choose an --out outside {folder}.")
