"""Counts workers' crashes, and remembers the resources that they held, so that others can clean up."""

from collections.abc import Iterator
from contextlib import contextmanager

import ray
from ray.util.placement_group import PlacementGroup

from raycap.engine.ray_internals import HeadNotes
from raycap.errors import RaycapError

IN_TRIAL = "RAYCAP_IN_TRIAL"
"""In a trial's process, the variable that holds the trial's ID."""
TRIES = 4
_notes = HeadNotes("raycap")


@contextmanager
def few_tries(work: str) -> Iterator[bool]:
    """Yields whether the work has been begun before.

    Ray Data repeats work whose process dies without end, and so would never report a lack of memory.
    """
    deaths = int(_notes.get(work) or 0)
    if deaths >= TRIES:
        # The count stays, since other work may kill this worker before it has reported the error.
        raise RaycapError(
            f"{TRIES} workers in turn died on the same shards, as they do when memory runs out. Lower "
            "the step's batch_size or its number of workers. Finished work is kept for the next run."
        )
    _notes.put(work, str(deaths + 1))
    try:
        yield deaths > 0
    finally:
        _notes.delete(work)


def note_reservation(owner: str) -> None:
    """Call it on a training worker. If its controller or trial dies, Ray keeps its resources reserved."""
    if group := ray.util.get_current_placement_group():
        _notes.put(f"group/{owner}", group.id.binary())


def free_reservation(owner: str) -> None:
    if group := _notes.get(f"group/{owner}"):
        ray.util.remove_placement_group(PlacementGroup(ray.PlacementGroupID(group)))
        _notes.delete(f"group/{owner}")
