"""Finds damaged results and marks them unfinished, so that the executor computes them again."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

from raycap.errors import RaycapError, sample
from raycap.job.plan import Plan
from raycap.progress import Progress
from raycap.steps.core.contract import Node
from raycap.store.checksums import Damaged
from raycap.store.leases import Seen
from raycap.store.lost_rows import short_shards
from raycap.store.results import Result, holding

_ATTEMPTS = 2
_LISTERS = 8


@dataclass
class Mender:
    plan: Plan
    progress: Progress
    waiting: Callable[[Node], Callable[[Seen], None]]
    _met: Counter[tuple[Node | None, str, str]] = field(default_factory=Counter)

    def _own(self) -> dict[str, tuple[Node, Result]]:
        """By address. A pinned fit belongs to another run, and cannot be made here."""
        return {
            result.address: (node, result)
            for node in reversed(self.plan.nodes)
            for result in (node.fitted, *node.rows.values())
            if result and result.name in self.plan.identities
        }

    def inspect(self) -> None:
        """Finds what a listing shows. Damage that keeps a file's size and time is found when it is read."""
        own = list(self._own().values())
        remote = bool(self.plan.store.fs.async_impl)
        with ThreadPoolExecutor(_LISTERS) as pool:
            found = list((pool.map if remote else map)(Result.suspects, [result for _, result in own]))
        for (node, result), suspects in zip(own, found, strict=True):
            if suspects and result.is_stored:
                self._reopen(node, result, partial(Result.suspects, result))

    def mend(self, damage: Damaged, reader: Node | None) -> Node:
        """Returns the step that has to run again."""
        if damage.folder not in (own := self._own()):
            raise damage
        self._met[key := (reader, damage.folder, damage.name)] += 1
        if self._met[key] > _ATTEMPTS:
            raise RaycapError(
                f"{damage.folder}/{damage.name} is damaged or missing each time that it is read. "
                "Check the storage, and that every node sees the same folder."
            )
        node, result = own[damage.folder]
        passing = [part for part in self.plan.may_pass if part[0].rows[part[1]].address == result.address]
        for part in passing:
            del self.plan.may_pass[part]
        if passing and not result.has_rows:
            return node  # A step has read rows that were not stored, and now they will be.
        # One damaged file is reason to read them all, and cheaper than a new start for each.
        self._reopen(node, result, lambda: None, damage.name)
        return node

    def _reopen(self, node: Node, result: Result, names: Callable[[], list[str] | None], *met: str) -> None:
        """`met` is what a reader failed on. An older record does not say that such a file should exist."""
        with holding([result], self.waiting(node)):
            short = short_shards(result) if met else ()
            if damaged := sorted({*result.damaged(names()), *result.damaged(met), *short}):
                self.progress.say(
                    f"Warning: {node.name}: damaged or missing in {result.name}, and computed again: "
                    f"{sample(damaged)}"
                )
                result.reopen(damaged)
            else:
                result.vouch()
