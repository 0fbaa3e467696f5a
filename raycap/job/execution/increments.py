"""Computes only the images that are new or changed, and takes the others' rows from earlier results.

A refiner's or an explanation's rows are not reused if any of them failed or were skipped.
"""

import hashlib
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from raycap.corpus.splits import subset
from raycap.job.execution.joining import Source, join_rows
from raycap.job.execution.making import TIMED, Maker
from raycap.job.fingerprints import Fingerprints
from raycap.job.graph import Graph
from raycap.job.plan import Plan, make_plan
from raycap.steps.core.contract import Node
from raycap.steps.core.stage import StagedStep
from raycap.store.checksums import Damaged
from raycap.store.leases import Lost
from raycap.store.results import Result, fingerprint, holding

LEAST_SHARE = 0.1
"""With fewer of a split's images unchanged, it is computed anew."""


@dataclass
class Change:
    token: str
    """Of the earlier images."""
    rows: np.ndarray
    """Each image's row among them, or -1."""
    earlier: dict[Node, Result]
    """For the steps that can use them."""


@dataclass
class Increments:
    plan: Plan
    prints: Fingerprints
    maker: Maker
    claim: Callable[[set[str]], None]
    """Keeps `raycap store --free` from removing these results while the command lasts."""

    def reuse(self, compute: Callable[[Plan], object]) -> None:
        """Whatever this leaves missing is computed in the usual way."""
        changes = {split: change for split in self.plan.corpus.splits if (change := self._change(split))}
        added = {split: np.flatnonzero(change.rows < 0) for split, change in changes.items()}
        for split, change in changes.items():
            names = ", ".join(dict.fromkeys(node.step_name for node in change.earlier))
            self.maker.progress.say(
                f"{split}: {len(added[split]):,} of {len(change.rows):,} images are new or changed. "
                f"The others keep their rows in {names}."
            )
        began, copies = time.monotonic(), dict[Node, Node]()
        if grown := [split for split in changes if len(added[split])]:
            corpus = replace(
                self.plan.corpus,
                splits={split: subset(self.plan.corpus.splits[split], added[split]) for split in grown},
            )
            # Which images count as new depends on the digests that are known by now, so they name the part.
            tokens = {
                split: fingerprint([self.prints.images(split), hashlib.sha256(added[split].data).hexdigest()])
                for split in grown
            }
            part, copies = self._pinned(
                {split: changes[split].earlier for split in grown}, self.prints.standing_for(corpus, tokens)
            )
            self.claim(set(part.identities))
            compute(part)
        seconds = time.monotonic() - began
        for split, change in changes.items():
            self._join(split, change, copies, seconds / sum(len(each.earlier) for each in changes.values()))
        # Not before the last join, so that a job which is stopped between two finds its part again.
        self.maker.settle()

    def _change(self, split: str) -> Change | None:
        if not (wanted := self._by_image(split)):
            return None
        for token, rows in self.prints.earlier_images(split):
            if (rows >= 0).mean() >= LEAST_SHARE:
                copies = self._pinned(
                    {split: wanted}, self.prints.standing_for(self.plan.corpus, {split: token})
                )[1]
                found = {node: copies[node].rows[split] for node in wanted}
                # First, so that what is found usable stays.
                self.claim({result.name for result in found.values() if result.is_stored})
                if earlier := self._usable(split, found):
                    return Change(token, rows, earlier)
        return None

    def _by_image(self, split: str) -> list[Node]:
        """The steps that lack rows, in which each row follows from one image and from stored fits."""
        fitted: set[Node] = set()
        found: list[Node] = []
        if not any(split in node.rows and self.plan.lacks(node, split) for node in self.plan.nodes):
            return []
        for node in self.plan.nodes:
            if fitted.issuperset(node.parents) and (node.fitted is None or node.fitted.is_stored):
                fitted.add(node)
                is_closed = all(each in found for each in node.parents if each.step.applies)
                if split in node.rows and isinstance(node.step, StagedStep) and is_closed:
                    found.append(node)
        # Mending a damaged result computes only its damaged shards.
        lacking = (node for node in found if self.plan.lacks(node, split))
        return [node for node in lacking if "damaged" not in (node.rows[split].record() or ())]

    def _usable(self, split: str, earlier: Mapping[Node, Result]) -> dict[Node, Result]:
        usable: dict[Node, Result] = {}
        for node, result in reversed(list(earlier.items())):
            readers = self.plan.may_pass.get((node, split))
            if (
                result.has_rows and not result.damaged(result.suspects())
                if readers is None
                else result.is_stored and any(each in usable for each in readers)
            ):
                usable[node] = result
        return dict(reversed(usable.items()))

    def _pinned(
        self, wanted: Mapping[str, Collection[Node]], prints: Fingerprints
    ) -> tuple[Plan, dict[Node, Node]]:
        """A plan that applies the same fits to other images, and its node for each of this plan's."""
        copies: dict[Node, Node] = {}
        for node in self.plan.nodes:
            inputs = {name: [copies[each] for each in group] for name, group in node.inputs.items()}
            copies[node] = Node(node.name, node.step, inputs, node.models, node.fitted)
        targets = {copies[node]: [split for split in wanted if node in wanted[split]] for node in copies}
        graph = Graph({node.name: node for node in copies.values()}, {}, {})
        part = make_plan(
            self.plan.job,
            graph,
            {node: each for node, each in targets.items() if each},
            prints,
            self.plan.store,
        )
        part.is_part = True
        for (node, split), readers in self.plan.may_pass.items():
            if own := [copies[each] for each in readers if split in copies[each].rows]:
                part.may_pass[copies[node], split] = own
        return part.sound(), copies

    def _join(self, split: str, change: Change, copies: Mapping[Node, Node], seconds: float) -> None:
        is_new, failing = change.rows < 0, set[Node]()
        for node, earlier in change.earlier.items():
            sources = [Source(earlier, change.rows)]
            if is_new.any():
                sources.append(Source(copies[node].rows[split], np.where(is_new, np.cumsum(is_new) - 1, -1)))
            # Only a whole run can judge how many rows may fail, and it tries them again.
            if not all(map(_is_flawless, sources)) or not failing.isdisjoint(node.lineage()):
                failing.add(node)
                continue
            result, passes = node.rows[split], (node, split) in self.plan.may_pass
            timed = {
                "on": "earlier rows",
                "resumed": True,
                "images": int(is_new.sum()),
                "results": [result.name],
            }
            with suppress(Damaged, Lost), holding([result], self.maker.waiting(node)):
                if not (result.is_stored if passes else result.has_rows):
                    facts = join_rows(node, split, self.plan, sources, passes)
                    self.maker.commit(node, result, facts | {TIMED: timed}, seconds)
            self.maker.check_rejects(node)


def _is_flawless(source: Source) -> bool:
    record = source.result.record()
    return record is not None and not any(map(record["facts"].get, ("failed", "skipped")))
