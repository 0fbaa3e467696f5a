"""Where a step's shards are worked through: on Ray's workers, or in the calling process."""

import gc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from raycap.engine.mapper import Mapper
from raycap.engine.resources import Placement

T = TypeVar("T")


class Runner:
    """Sends the work to Ray, whose workers load their models anew for each step."""

    keeps_models = False

    def map(
        self, mapper: Mapper[Any], items: Sequence[Any], placement: Placement, on_item: Callable[[Any], None]
    ) -> None:
        from raycap.engine.map import map_shards

        map_shards(mapper, items, placement, on_item)

    def kept(self, key: Hashable, load: Callable[[], T]) -> T:
        """What `load` gives, or gave earlier. `key` must cover all that determines it."""
        return load()


class InProcess(Runner):
    """Does the work here. What it loads stays in `cache`, for the runner of a sweep's next trial."""

    keeps_models = True

    def __init__(self, cache: dict[Hashable, Any]) -> None:
        self.cache = cache
        self._used: set[Hashable] = set()

    def map(
        self, mapper: Mapper[Any], items: Sequence[Any], placement: Placement, on_item: Callable[[Any], None]
    ) -> None:
        if items:
            mapper.load()
        for item in items:
            on_item(mapper.write(item, mapper.read(item)))

    def kept(self, key: Hashable, load: Callable[[], T]) -> T:
        self._used.add(key)
        if key not in self.cache:
            # What this runner has not asked for may be the very model that the new one replaces.
            for other in self.cache.keys() - self._used:
                del self.cache[other]
            gc.collect()
            self.cache[key] = load()
        value: T = self.cache[key]
        return value
