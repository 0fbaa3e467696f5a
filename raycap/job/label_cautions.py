"""What the user should know of labels that a run cannot predict, or that its scores leave out."""

import re
from collections.abc import Iterator

from raycap.corpus.corpus import Corpus
from raycap.errors import sample
from raycap.job.graph import Graph
from raycap.steps.core.contract import Node

_NAMED = 20
_SIDE = re.compile(r"(?i)(?<![a-z])(?:left|right|dextrocardia|situs)(?![a-z])")


def of_labels(graph: Graph, corpus: Corpus) -> Iterator[str]:
    yield from dict.fromkeys([*_left_out(graph, corpus), *_mirrored(graph, corpus), *_few_positives(graph)])
    for name, scorer in graph.scorers.items():
        if (node := graph.nodes[name]).task == "concepts" and not node.step.is_baseline:
            yield from _of_silence(node, scorer)
            if node in graph.submitted.values():
                yield from _unranked(node, scorer, corpus)


def _left_out(graph: Graph, corpus: Corpus) -> Iterator[str]:
    """Thousands of rare CUIs are meant to go, but a label with a name is a finding that someone chose."""
    for node in graph.nodes.values() if corpus.named_labels and "train" in corpus.splits else ():
        if (least := getattr(node.step, "min_count", 1)) > 1 and node.fitted:
            seen = {label for labels in corpus.labels("train", "concepts").values() for label in labels}
            if lost := sorted(seen.intersection(corpus.named_labels) - set(node.fit.facts["vocabulary"])):
                yield (
                    f"{node.step_name} never predicts these labels, which fewer training images have than "
                    f"its `min_count` of {least}: {sample(lost, _NAMED)}. To learn them, set it to 1."
                )


def _mirrored(graph: Graph, corpus: Corpus) -> Iterator[str]:
    for node in graph.nodes.values():
        if getattr(getattr(node.step, "augment", None), "flip", 0) and node.fitted:
            names = (corpus.names.get(label, "") for label in node.fit.facts["vocabulary"])
            if sided := list(filter(_SIDE.search, names)):
                yield (
                    f"{node.step_name} mirrors its training images, so it cannot learn the side of these "
                    f"labels: {sample(sided)}. Set `augment.flip` to 0."
                )


def _few_positives(graph: Graph) -> Iterator[str]:
    """A threshold that finds all of n positives is expected to find n / (n + 1) of new ones."""
    for node in graph.nodes.values():
        if node.step.kind == "threshold" and node.fitted and (target := getattr(node.step, "sensitivity", 0)):
            counts = node.fit.facts["positives"]
            if few := [label for label, count in counts.items() if count / (count + 1) < min(target, 0.99)]:
                yield (
                    f"{node.step_name} was tuned on too few images with these labels to expect a sensitivity "
                    f"of {target:g} on new ones: {sample(few, _NAMED)}."
                )


def _of_silence(node: Node, scorer: Node) -> Iterator[str]:
    counts = {split: rows.facts["metrics"]["distinct_concepts"] for split, rows in scorer.rows.items()}
    if "test" in node.rows.keys() - counts.keys():
        counts["test"] = any(any(shard.read().values) for shard in node.shards("test"))
    if silent := [split for split, count in counts.items() if not count]:
        yield (
            f"{node.name} predicts nothing for any image of {' or '.join(silent)}. If its threshold lies "
            "above every score, give it a lower `value`, or `search: macro_f1`, which suits rare findings."
        )


def _unranked(node: Node, scorer: Node, corpus: Corpus) -> Iterator[str]:
    lost = {
        label
        for split, rows in scorer.rows.items()
        if "macro_auroc" in rows.facts["metrics"]
        for label, figures in rows.facts["labels"].items()
        if figures["auroc"] is None
        and 0 < figures["support"] < len(corpus.labels(split, "concepts")) - figures.get("unknown", 0)
    }
    if lost:
        yield (
            f"macro_auroc and macro_average_precision leave out these labels, for which {node.name} has no "
            f"scores: {sample(sorted(lost), _NAMED)}. In the F1 scores they count as missed."
        )
