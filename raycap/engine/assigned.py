"""What Ray has reserved for this process, if it is one of the user's own actors."""

import sys

from raycap.engine.resources import Machine


def assigned() -> Machine | None:
    """None outside an actor. Ray hides no GPU from an actor that asked for none, so this must be heeded."""
    if not (ray := sys.modules.get("ray")) or not ray.is_initialized():
        return None
    if (context := ray.get_runtime_context()).get_actor_id() is None:
        return None
    resources = context.get_assigned_resources()
    return Machine(resources.get("CPU", 0), resources.get("GPU", 0))
