"""The work that a runner is given."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

Item = TypeVar("Item")


class Mapper(Generic[Item]):
    """Work on one shard at a time. Ray may repeat a shard after a crash, so `write` must bear that."""

    has_model = True
    """Whether `load` is slow."""
    decodes = False
    """Whether `read` decodes images, which takes a CPU of its own."""
    threaded = False
    """Whether threads can share it, and spend most of their time outside Python's interpreter lock."""

    @property
    def batch_size(self) -> int | None:
        """How many images its model takes at once, if that can be set."""
        return None

    def load(self) -> None:
        """Runs once in each worker's process. It keeps what it loads in attributes of its own."""

    def read(self, item: Item) -> Any:
        """Fetch the shard's input. It must not need the model, and may run while another shard is written."""
        raise NotImplementedError

    def write(self, item: Item, inputs: Any) -> Any:
        """Compute and store the shard's output. Returns news for the driver: usually the count of images."""
        raise NotImplementedError


class LazyItems(Sequence[Any]):
    """Makes each item when it is asked for. All at once, a large split's would not fit the driver."""

    def __init__(self, make: Callable[..., Any], arguments: Sequence[tuple[Any, ...]]) -> None:
        self.make, self.arguments = make, arguments

    def __len__(self) -> int:
        return len(self.arguments)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return LazyItems(self.make, self.arguments[index])
        return self.make(*self.arguments[index])
