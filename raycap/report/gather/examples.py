"""The submitted predictions, image by image: their mistakes, their neighbours and their boxes."""

from collections.abc import Mapping, Sequence
from typing import Any

from raycap.corpus.submissions import caption_of, concepts_of
from raycap.corpus.tables.labels import Task
from raycap.errors import InputError, sample
from raycap.explain.drawing import is_placed
from raycap.explain.regions import Region, regions_in
from raycap.job.finished_run import Finished
from raycap.job.rejects import rejects_of
from raycap.report.gather.scores import scores_by_id
from raycap.report.render import examples
from raycap.report.render.examples import Gallery, Judged, Key, clipped
from raycap.report.render.mistakes import concept_tallies, word_mistakes
from raycap.report.render.page import Mistakes
from raycap.report.render.pictures import pictures_of
from raycap.report.render.scores import Board
from raycap.retrieval.neighbours import neighbours_in
from raycap.steps.core.contract import Node, Product

_NEIGHBOURS, _REGIONS = 3, 12
_NEIGHBOUR_SIDE, _WITH_NEIGHBOUR_PICTURES = 104, 40
_EXPLAINED_BY = {"cam": "tagger", "qformer": "captioner"}


def submitted(run: Finished, node: Node, split: str) -> dict[str, Any]:
    """What a submission says of each image."""
    stored, read = node.predictions(split), concepts_of if node.task == "concepts" else caption_of
    return {key: read(stored.get(key)) for key in run.corpus.splits[split].ids}


def judged_of(run: Finished, boards: Mapping[Task, Board | None]) -> list[Judged]:
    """The submitted steps, on the split that ranks them and on test."""
    found = []
    for task, node in run.graph.submitted.items():
        board = boards[task]
        for split in dict.fromkeys((board.split if board else "test", "test")):
            if split in node.rows:
                metric = board.metric if board and board.split == split else None
                scores = scores_by_id(run, node.name, split, metric) if metric else None
                gold, predicted = run.corpus.splits[split].labels(task), [submitted(run, node, split)]
                found.append(
                    Judged(
                        task, split, metric if scores else None, gold, predicted, [scores] if scores else []
                    )
                )
    return found


def mistakes_of(run: Finished, judged: Sequence[Judged], task: Task) -> Mistakes | None:
    if not (own := next((each for each in judged if each.task == task and each.gold), None)) or not own.gold:
        return None
    about = run.graph.submitted[task].name, own.split, len(own.gold)
    if task == "captions":
        return Mistakes(*about, words=word_mistakes(own.gold, own.predicted[0]))
    return Mistakes(*about, concepts=concept_tallies(own.gold, own.predicted[0]))


def gallery_of(
    run: Finished, judged: Sequence[Judged], mistakes: Sequence[Mistakes], ids: Sequence[str], pictures: int
) -> Gallery | None:
    if unknown := [key for key in ids if not any(key in each.predicted[0] for each in judged)]:
        splits = " or ".join(dict.fromkeys(each.split for each in judged)) or "any split"
        raise InputError(f"--ids: the run has no prediction in {splits} for {sample(unknown)}.")
    if not judged:
        return None
    leads = [table for each in mistakes for table in each.leads()]
    rejects = rejects_of(run.graph.nodes.values())
    gallery = examples.gallery_of(run.corpus, judged, ["Predicted"], leads, rejects, ids, pictures)
    for split in gallery.distinct("split"):
        keys = [key for key in gallery.pictured if key[0] == split]
        if explainer := _related(run, split, "explanations"):
            _add_boxes(run, gallery, explainer, split, keys)
        if retriever := _related(run, split, "neighbours"):
            _add_neighbours(run, gallery, retriever, split, keys)
    return gallery


def _related(run: Finished, split: str, product: Product) -> Node | None:
    """A step that feeds a submitted one or follows from it, or else the job's last of its kind."""
    chosen = set(run.graph.submitted.values())
    behind = {each for node in chosen for each in node.lineage()}
    offered = [
        each for each in run.graph.nodes.values() if each.step.yields == product and split in each.rows
    ]
    return max(
        reversed(offered),
        key=lambda each: (len(chosen & {*each.parents}), each in behind, len(chosen & {*each.lineage()})),
        default=None,
    )


def _add_boxes(run: Finished, gallery: Gallery, node: Node, split: str, keys: Sequence[Key]) -> None:
    def box(region: Region) -> dict[str, Any]:
        sources = node.inputs.get(_EXPLAINED_BY.get(region.method or "", ""), [node])
        return {
            "term": clipped(region.term, 80),
            "edges": [round(edge, 4) for edge in region.box] if is_placed(region) else None,
            "method": "modality" if region.modality else region.method,
            "step": sources[0].name,
            "strength": region.confidence,
            "uncertain": region.uncertain,
            "sureFrom": getattr(node.step, "sure_from", 0),
        }

    for key, row in run.rows(node, split, [key for _, key in keys]).items():
        gallery.rows[split, key]["boxes"] = list(map(box, regions_in(row[:_REGIONS])))


def _add_neighbours(run: Finished, gallery: Gallery, node: Node, split: str, keys: Sequence[Key]) -> None:
    rows = run.rows(node, split, [key for _, key in keys])
    near = {key: neighbours_in(rows.get(key[1], [])[:_NEIGHBOURS]) for key in keys}
    sources = [run.corpus.splits[name].files for name in node.step.fit_splits() if name in run.corpus.splits]
    files = {
        each.id: next(filter(None, (source.get(each.id) for source in sources)), None)
        for key in keys[:_WITH_NEIGHBOUR_PICTURES]
        for each in near[key]
    }
    drawn = pictures_of(run.corpus.fs, files.values(), _NEIGHBOUR_SIDE)
    places = {name: gallery.embed(drawn[file]) for name, file in files.items()}
    for key, own in near.items():
        gallery.rows[key]["neighbours"] = {
            "step": node.name,
            "found": [
                [clipped(each.id, 120), each.similarity, clipped(each.caption, 300), places.get(each.id)]
                for each in own
            ],
        }
