"""Steps that only combine stored scores or choices. A sweep can try their settings in memory."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import Field

from raycap.concepts.cells import Cells
from raycap.engine.resources import Work
from raycap.errors import InputError, suggest
from raycap.steps.core.contract import Input, Node
from raycap.steps.core.stage import StagedStep


class Combiner(StagedStep):
    work: ClassVar[Work] = "tasks"
    follows = True

    def combine(self, node: Node, cells: Cells, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """What `apply` would give in these cells, from its inputs' values in them."""
        raise NotImplementedError

    def ranks(self, node: Node, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """For a step that yields concepts, the values by which `apply` lists them, highest first."""
        return inputs[0]

    def combines(self) -> bool:
        """Whether `combine` covers these settings."""
        return True

    def tuning_split(self) -> str | None:
        """The split whose gold `combine` takes from `cells.tuning`."""
        return None

    def lowest_score(self) -> float:
        """A cell in which every score is below this cannot change its result."""
        return np.inf


class Ensemble(Combiner):
    of: Annotated[list[str], Input("scores", "concepts")]
    """The steps that are the members."""
    weights: dict[str, Annotated[float, Field(ge=0)]] = Field(default_factory=dict)
    """Each member's weight, by its name or by that of a repeated step. Whatever is not named weighs 1."""

    def identity(self) -> dict[str, Any]:
        # Weights go by name, so with them the names count too.
        return super().identity() | ({"of": self.of} if self.weights else {})

    def weights_of(self, node: Node) -> list[float]:
        named = self.weights
        return [
            named[each.name] if each.name in named else named.get(each.step_name, 1.0)
            for each in node.inputs["of"]
        ]

    def check(self, node: Node) -> None:
        names = {name for each in node.inputs["of"] for name in (each.name, each.step_name)}
        for name in self.weights.keys() - names:
            raise InputError(
                f"weights names '{name}', which is not among its members. {suggest(name, names)}"
            )
        if not any(self.weights_of(node)):
            raise InputError("every weight is 0")
