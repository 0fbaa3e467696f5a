"""A few predictions with their images, neighbours and boxes. Only those images are opened."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from raycap.corpus.submissions import caption_of, concepts_of
from raycap.corpus.tables.labels import Task
from raycap.explain.regions import regions_in
from raycap.job.finished_run import Finished
from raycap.job.rejects import rejects_of
from raycap.report.gather.scores import image_scores
from raycap.report.render import examples
from raycap.report.render.examples import Example, Gallery, Piece
from raycap.report.render.pictures import Picture, picture_of
from raycap.report.render.scores import Board
from raycap.retrieval.neighbours import neighbours_in
from raycap.steps.core.contract import Node, Product

_SIDE, _NEIGHBOUR_SIDE = 360, 104
_NEIGHBOURS, _REGIONS = 3, 8


def gallery_of(run: Finished, task: Task, board: Board | None) -> Gallery | None:
    """Of the submitted step. Rejected images are no examples: their scores say nothing of the model."""
    if (node := run.graph.submitted.get(task)) is None:
        return None
    scores = board and image_scores(run, node.name, board.split, board.metric)
    split = board.split if board and scores is not None else "test"
    if split not in node.rows:
        return None
    gold, rejects = run.corpus.splits[split].labels(task) or {}, rejects_of(node.lineage())
    if scores is None:
        readable = [key for key in run.corpus.splits[split].ids if (split, key) not in rejects]
        groups, score_of = {"The first images": readable[: examples.EACH_END]}, {}
    else:
        scores[[(split, key) in rejects for key in gold]] = np.nan
        groups = examples.choose(gold, scores)
        score_of = dict(zip(gold, scores.tolist(), strict=True))

    ids = list(chain(*groups.values()))
    retriever, explainer = (_related(run, node, split, each) for each in ("neighbours", "explanations"))
    predicted, neighbours, regions = (
        run.rows(each, split, ids) if each else {} for each in (node, retriever, explainer)
    )

    def example(key: str) -> Example:
        near = neighbours_in(neighbours.get(key, [])[:_NEIGHBOURS])
        sources = retriever.step.fit_splits() if retriever else ()
        return Example(
            key,
            score_of.get(key),
            _picture(run, [split], key, _SIDE),
            *_compared(run, task, gold.get(key), predicted.get(key)),
            [(each, _picture(run, sources, each.id, _NEIGHBOUR_SIDE)) for each in near],
            sorted(regions_in(regions.get(key, [])[:_REGIONS]), key=lambda region: region.modality),
        )

    return Gallery(
        task,
        node.name,
        split,
        board.metric if board and score_of else None,
        {title: [example(key) for key in keys] for title, keys in groups.items()},
        retriever.name if retriever else None,
        explainer.name if explainer else None,
    )


def _related(run: Finished, node: Node, split: str, product: Product) -> Node | None:
    """A step that feeds this one or follows from it, or else the job's last of its kind."""
    own = node.lineage()
    offered = [
        each for each in run.graph.nodes.values() if each.step.yields == product and split in each.rows
    ]
    return max(
        reversed(offered),
        key=lambda each: (node in each.parents, each in own, node in each.lineage()),
        default=None,
    )


def _picture(run: Finished, splits: Sequence[str], key: str, side: int) -> Picture:
    files = (run.corpus.splits[name].files.get(key) for name in splits if name in run.corpus.splits)
    return picture_of(run.corpus.fs, next(filter(None, files), None), side)


def _compared(
    run: Finished, task: Task, gold: str | list[str] | None, row: list[str] | None
) -> tuple[list[Piece] | None, list[Piece]]:
    if task == "captions":
        caption, truth = caption_of(row), str(gold or "")
        return None if gold is None else examples.words(truth, caption), examples.words(caption, truth)
    cuis, true, names = concepts_of(row), list(gold or ()), run.corpus.names
    return None if gold is None else examples.concepts(true, cuis, names), examples.concepts(
        cuis, true, names
    )
