"""Makes one pipeline of some steps of a plan, and decides which of their rows it stores."""

from collections.abc import Callable, Mapping, Sequence

from raycap.job.execution.counting import WRITTEN
from raycap.job.plan import Part, Plan
from raycap.pipeline.applying import add_step, apply
from raycap.pipeline.runner import Runner
from raycap.pipeline.stages import Pipeline
from raycap.steps.core.contract import Context, Facts, Node


def stream(
    plan: Plan, splits: Mapping[Node, Sequence[str]], context: Callable[[Node], Context], runner: Runner
) -> tuple[dict[Part, Facts], dict[Node, float]]:
    """`splits` has each step after its inputs, with the splits whose results are leased for it.

    Returns what each record should say, those of the feeds included, and each step's share of the time.
    """
    parts = [(node, split) for node, names in splits.items() for split in names]

    def passes(node: Node, split: str) -> bool:
        readers = plan.may_pass.get((node, split))
        return readers is not None and all(
            (each, split) in parts or not plan.lacks(each, split) for each in readers
        )

    due: dict[Node, list[str]] = {}
    for feed, split in dict.fromkeys((each, part[1]) for part in parts for each in plan.fed(*part)):
        due.setdefault(feed, []).append(split)
    due |= {node: list(names) for node, names in splits.items()}
    head = max(map(context, splits), key=lambda each: each.placement.gpus)
    pipeline = Pipeline(head.placement, kept={part for part in parts if not passes(*part)})
    for node, names in due.items():
        add_step(pipeline, context(node), names, runner.where == "trial")
    facts, done = apply(pipeline, due, head, runner.run)
    facts = {part: each | {WRITTEN: done.rows[part[0].name, part[1]]} for part, each in facts.items()}
    return facts, {node: done.seconds.get(node.name, 0) / (sum(done.seconds.values()) or 1) for node in due}
