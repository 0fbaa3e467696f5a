"""Takes a pipeline through the shards that a corpus's results lack, and says what their records hold."""

import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from raycap.errors import InputError
from raycap.pipeline.failures import Budget, forget_failures
from raycap.pipeline.lots import Done
from raycap.pipeline.stages import Pipeline
from raycap.pipeline.todo import Todo, missing_shards
from raycap.steps.core.contract import Context, Facts, Node
from raycap.steps.core.stage import Site
from raycap.store.results import PASSED

Run = Callable[[Pipeline, Todo, Callable[[Done | None], None]], None]


def add_step(pipeline: Pipeline, context: Context, splits: Sequence[str], is_trial: bool = False) -> None:
    corpus = context.corpus

    def site(facts: Callable[[Node], Facts]) -> Site:
        images = sum(len(corpus.splits[split].ids) for split in splits)
        given = images, corpus.named_labels, context.store, context.progress.say, is_trial
        return Site(context.node, context.placement, facts, *given)

    pipeline.add(context.node, site, splits)


def apply(
    pipeline: Pipeline, due: Mapping[Node, Sequence[str]], context: Context, run: Run
) -> tuple[dict[tuple[Node, str], Facts], Done]:
    """`due` has each feed and stage with its splits. The results that are kept must be leased."""
    corpus, done = context.corpus, Done()
    sizes = {split: len(corpus.splits[split].ids) for splits in due.values() for split in splits}
    budgets = {
        node: Budget(node.name, 1 if context.is_part else stage.max_failures, sizes)
        for node, stage in pipeline.stages.items()
        if stage.max_failures is not None
    }
    for node in budgets:
        for split in due[node]:
            forget_failures(node, split)
    todo = missing_shards(pipeline, due, corpus, context.shard_size)
    used = {name for work in todo.works for name in work.computed}
    sent = replace(
        pipeline,
        stages={node: stage for node, stage in pipeline.stages.items() if node.name in used},
        budgets=budgets,
        corpus=corpus.storage or corpus.address,
        listed_on=socket.gethostname(),
        undigested=dict(context.undigested),
        is_timed=context.on_lap is not None,
    )
    earlier = sum(sizes.values()) - sum(work.images for work in todo.works)
    with context.counting(sum(sizes.values())) as meter:

        def on_done(news: Done | None) -> None:
            if news:
                done.add(news)
                meter.update(earlier + done.images)
            context.stop_if_cancelled()

        run(sent, todo, on_done)
    for lap in done.laps if context.on_lap else ():
        context.on_lap(lap)  # type: ignore[misc]
    parts = [(node, split) for node, splits in due.items() for split in splits]
    return {part: _facts(replace(sent, stages=pipeline.stages), *part, context) for part in parts}, done


def _facts(pipeline: Pipeline, node: Node, split: str, context: Context) -> Facts:
    result, is_kept = node.rows[split], (node, split) in pipeline.kept
    if is_kept and not result.names() >= {shard.name for shard in node.shards(split)}:
        raise InputError(
            f"Workers wrote to {context.store.address}, but their files are not there. On several nodes, "
            "--out (or --store) must be a shared file system or an object store."
        )
    facts: Facts = {} if is_kept else {PASSED: True}
    if node in pipeline.feeds:
        return facts | {"rejects": result.noted_rejects() if is_kept or not result.is_stored else {}}
    if node in pipeline.budgets:
        facts |= pipeline.budgets[node].settle(split, result)
        if facts["failed"]:
            context.progress.say(f"Warning: {node.name}: {facts['failed']:,} rows of '{split}' failed.")
    return pipeline.stages[node].facts | facts
