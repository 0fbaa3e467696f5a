"""The work that the Ray Data runner is given."""

from typing import Any, Generic, TypeVar

Item = TypeVar("Item")


class Mapper(Generic[Item]):
    """Work on one shard at a time. Ray may repeat a shard after a crash, so `write` must bear that."""

    has_model = True
    """Whether `load` is slow enough that the work needs actors."""

    @property
    def batch_size(self) -> int | None:
        """How many images its model takes at once, if that can be set."""
        return None

    def load(self) -> None:
        """Runs once in each actor, or in each task."""

    def read(self, item: Item) -> Any:
        """Fetch the shard's input. It runs on a CPU and must not need the model."""
        raise NotImplementedError

    def write(self, item: Item, inputs: Any) -> int:
        """Compute and store the shard's output. Returns how many images that covered."""
        raise NotImplementedError
