"""Scores blocks of configurations from the cells in memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from raycap.concepts.cells import Cells
from raycap.corpus.submissions import MAX_CONCEPTS
from raycap.errors import InputError
from raycap.steps.core.combiner import Combiner
from raycap.steps.core.contract import Node
from raycap.sweeping.in_memory.layers import Layers
from raycap.sweeping.in_memory.reach import sources
from raycap.sweeping.in_memory.variants import MOST_NODES, Variants
from raycap.sweeping.space import Values

# So many choices of cells stay in a core's cache while their F1 is taken.
_CELLS_AT_ONCE = 2**19
_LEAST_KEPT_BYTES = 2**26


class Board:
    """All that a trial needs. Its arrays reach the trials through Ray's object store, without a copy."""

    def __init__(
        self, variants: Variants, target: str, cells: Cells, stored: dict[str, np.ndarray], whole: bool
    ) -> None:
        """`whole` if some step takes the cells for a matrix."""
        self.variants, self.target, self.layers = variants, target, None
        self.may_pass_cap = bool(np.bincount(cells.images, minlength=1).max() > MAX_CONCEPTS)
        if not whole and not self.may_pass_cap:
            self.layers = Layers(cells)
            order = self.layers.order
            counted = None if cells.counted is None else cells.counted[order]
            cells = replace(cells, images=cells.images[order], correct=cells.correct[order], counted=counted)
            stored = {name: values[order] for name, values in stored.items()}
        self.cells, self.stored = cells, stored
        room = max(_LEAST_KEPT_BYTES, sum(values.nbytes for values in stored.values()))
        self._most_kept = room // (4 * len(cells.images) + 2**10)
        self._kept: dict[Any, np.ndarray] = {}
        self._sources: dict[Node, list[str]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept": {}, "_sources": {}}

    def score_block(
        self, block: Sequence[tuple[int, Values]], report: object = None
    ) -> list[float | InputError]:
        """It serves as a Tune trial. A configuration that is not a valid job fails alone."""
        outcomes: list[float | InputError] = []
        size = 1 + _CELLS_AT_ONCE // (len(self.cells.images) + len(self.cells.sizes))
        for start in range(0, len(block), size):
            choices = [self._choice(values) for _, values in block[start : start + size]]
            sound = [each for each in choices if isinstance(each, np.ndarray)]
            scores = iter(self.layers.f1(sound) if self.layers and sound else map(self.cells.f1, sound))
            outcomes += [each if isinstance(each, InputError) else next(scores) for each in choices]
        return outcomes

    def _choice(self, values: Values) -> np.ndarray | InputError:
        """The cells that the configuration would submit."""
        if len(self._kept) > self._most_kept:
            self._kept.clear()
        if len(self._sources) > MOST_NODES:
            self._sources.clear()
        try:
            nodes = self.variants.nodes(values)
            node = nodes[self.target]
            step, inputs = cast(Combiner, node.step), self._inputs(node, nodes, dict(self.stored))
            chosen = step.combine(node, self.cells, inputs)
        except InputError as error:
            return InputError(str(error))  # Its traceback would keep the arrays.
        if self.may_pass_cap and np.bincount(self.cells.images[chosen], minlength=1).max() > MAX_CONCEPTS:
            return _capped(chosen, step.ranks(node, inputs), self.cells.images)
        return chosen

    def _inputs(self, node: Node, nodes: dict[str, Node], known: dict[str, np.ndarray]) -> list[np.ndarray]:
        """`known` has this configuration's values so far. The rest may be those of an earlier one."""
        if (names := self._sources.get(node)) is None:
            names = self._sources[node] = [parent.name for parent in sources(node)]
        inputs = []
        for name in names:
            if (values := known.get(name)) is None and (values := self._kept.get(own := nodes[name])) is None:
                given = self._inputs(own, nodes, known)
                # A node that reads only stored values is its own key. Other inputs are kept for as long as
                # this is, so no other array takes their `id`.
                key = own if self.stored.keys() >= {*self._sources[own]} else (own, *map(id, given))
                if (values := self._kept.get(key)) is None:
                    values = self._kept[key] = cast(Combiner, own.step).combine(own, self.cells, given)
                known[name] = values
            inputs.append(values)
        return inputs


def _capped(chosen: np.ndarray, ranks: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Each image's first concepts, in the order of `concept_lists`. The cells lie image by image."""
    taken = np.flatnonzero(chosen)
    taken = taken[np.lexsort((-ranks[taken], images[taken]))]
    places = np.arange(len(taken)) - np.searchsorted(images[taken], images[taken])
    capped = np.zeros_like(chosen)
    capped[taken[places < MAX_CONCEPTS]] = True
    return capped
