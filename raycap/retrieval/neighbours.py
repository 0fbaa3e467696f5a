"""A retrieved image, as it is stored: one JSON object for each neighbour, best first."""

import json
from collections.abc import Iterable
from typing import NamedTuple


class Neighbour(NamedTuple):
    id: str
    similarity: float
    caption: str


def stored(neighbours: Iterable[Neighbour]) -> list[str]:
    return [json.dumps(neighbour._asdict()) for neighbour in neighbours]


def neighbours_in(row: Iterable[str]) -> list[Neighbour]:
    return [Neighbour(**json.loads(text)) for text in row]
