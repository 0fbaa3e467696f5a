"""The `tag` step's steady rate on two actors against one, with one core each."""

from typing import Any

from benchmarks.inputs import SOURCE
from benchmarks.steady import tagging
from benchmarks.taggers import BACKBONE
from benchmarks.timing import TURNS, in_turns


def measure(repeats: int = TURNS) -> dict[str, Any]:
    with tagging(2) as (on_actors, _, _):
        sides = {
            "raycap": lambda: on_actors(2)["images_per_second"],
            "peer": lambda: on_actors(1)["images_per_second"],
        }
        return in_turns(sides, repeats, "images_per_second") | {"inputs": SOURCE, "model": BACKBONE}
