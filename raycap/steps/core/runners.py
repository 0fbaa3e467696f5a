"""Where a step's shards are worked through: on Ray's workers, or in the calling process."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from typing import Any, TypeVar
from uuid import uuid4

from raycap.engine import kept_models, local
from raycap.engine.cluster.runtime import Runtime
from raycap.engine.mapper import Mapper
from raycap.engine.resources import Placement

T = TypeVar("T")

FEW_SHARDS = 32
"""With more, a step goes to Ray without first being tried here."""


class Runner:
    """Sends the work to Ray."""

    keeps_models = False
    """Whether what `kept` gives lasts through many runs of a step."""

    def __init__(self, command: str | None = None) -> None:
        self.command = command or uuid4().hex

    def map(
        self, mapper: Mapper[Any], items: Sequence[Any], placement: Placement, on_item: Callable[[Any], None]
    ) -> None:
        from raycap.engine.map import map_shards

        map_shards(mapper, items, placement, on_item)

    def train(
        self, work: Callable[..., None], placement: Placement, scratch: str, restarts: int, watch: Any
    ) -> None:
        from raycap.engine.train import train_on_workers

        train_on_workers(work, placement, scratch, restarts, watch)

    def kept(self, key: Hashable, load: Callable[[], T]) -> T:
        """What `load` gives, or gave earlier in this process. `key` must cover all that determines it."""
        # A worker may outlive a command, and a result may have been computed anew by the next.
        return kept_models.kept((self.command, key), load)


class WhereverFaster(Runner):
    """Does here what is too small to repay Ray, and starts Ray for the rest."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime = runtime
        self._models: dict[Hashable, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.command,)

    def map(
        self, mapper: Mapper[Any], items: Sequence[Any], placement: Placement, on_item: Callable[[Any], None]
    ) -> None:
        # A copy is loaded here, so that what goes to Ray holds no model.
        if items and (left := self._map_here(copy(mapper), items, placement, on_item)):
            self._models.clear()
            self.runtime.start()
            super().map(mapper, left, placement, on_item)

    def _map_here(
        self, mapper: Mapper[Any], items: Sequence[Any], placement: Placement, on_item: Callable[[Any], None]
    ) -> Sequence[Any]:
        """Returns the items that are left for Ray."""
        runtime, is_few = self.runtime, len(items) <= FEW_SHARDS
        # A cluster's head is given no images and no models.
        is_light = is_few and not (mapper.has_model or mapper.decodes) and runtime.may_work_here
        if mapper.threaded and not placement.gpus and (runtime.is_own_machine or is_light):
            with local.as_a_worker("A worker"):
                mapper.load()
                return local.map_on_threads(mapper, items, placement, on_item, may_stop=not is_light)
        # Once Ray is up, steps run side by side on threads, which would share torch.
        if runtime.is_alone and (is_few or placement.workers == 1):
            with local.as_a_worker("A worker"):
                with kept_models.keeping(self._models):
                    mapper.load()
                return local.map_in_turn(mapper, items, placement, on_item)
        return items

    def trains_here(self, placement: Placement) -> bool:
        is_one = placement.workers == 1 and not placement.gpus and not placement.helpers
        return is_one and self.runtime.is_alone and local.can_train_here()

    def train(
        self, work: Callable[..., None], placement: Placement, scratch: str, restarts: int, watch: Any
    ) -> None:
        self._models.clear()
        if self.trains_here(placement):
            local.train_here(work, watch)
        else:
            self.runtime.start()
            super().train(work, placement, scratch, restarts, watch)


class InProcess(Runner):
    """Does the work here. What it loads stays in `cache`, for the runner of a sweep's next trial."""

    keeps_models = True

    def __init__(self, cache: dict[Hashable, Any], threads: int | None = None) -> None:
        """Without `threads`, a step has as many as one of its workers would."""
        super().__init__()
        self._keeper, self._threads = kept_models.Keeper(cache), threads

    def map(
        self, mapper: Mapper[Any], items: Sequence[Any], placement: Placement, on_item: Callable[[Any], None]
    ) -> None:
        if items:
            mapper.load()
            if self._threads:
                local.use_threads(self._threads)
        for item in items:
            on_item(mapper.write(item, mapper.read(item)))

    def kept(self, key: Hashable, load: Callable[[], T]) -> T:
        return self._keeper.kept(key, load)
