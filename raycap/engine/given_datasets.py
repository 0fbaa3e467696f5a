"""Works on a Ray Data table that the user made, where its blocks lie."""

from collections.abc import Callable
from typing import Any, TypeVar

from ray import cloudpickle

from raycap.engine.failures import explain
from raycap.errors import RaycapError

T = TypeVar("T")


def of_each_block(dataset: Any, work: Callable[[Any], T]) -> list[T]:
    """`work` gets NumPy columns on a worker, and only what it returns comes here, in the table's order."""

    def attempt(batch: Any) -> dict[str, list[bytes]]:
        try:
            outcome: T | RaycapError = work(batch)
        except RaycapError as error:  # Ray Data would reduce it to text.
            outcome = error
        return {"outcome": [cloudpickle.dumps(outcome)]}

    mapped = dataset.map_batches(attempt, batch_size=None, batch_format="numpy")
    # The two share their options, so the user's are put back.
    options, outcomes = mapped.context.execution_options, []
    was_ordered, options.preserve_order = options.preserve_order, True
    try:
        for row in mapped.iter_rows():
            if isinstance(outcome := cloudpickle.loads(row["outcome"]), RaycapError):
                raise outcome
            outcomes.append(outcome)
    except Exception as error:
        raise explain(error, "Reading the Ray Data table") from error
    finally:
        options.preserve_order = was_ordered
    return outcomes
