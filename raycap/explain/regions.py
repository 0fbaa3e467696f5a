"""Where a term is in an image, as it is stored: one JSON object for each region."""

import json
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

Box = tuple[float, float, float, float]
Method = Literal["cam", "qformer", "vlm"]

WHOLE: Box = (0.0, 0.0, 1.0, 1.0)


class Region(NamedTuple):
    term: str
    box: Box
    """Left, top, right and bottom, as shares of the original image's width and height."""
    modality: bool = False
    uncertain: bool = False
    peak: tuple[float, float] | None = None
    """The heat map's highest point, where there is a map."""
    cui: str | None = None
    method: Method | None = None
    """What placed the box. A modality's frame has none."""
    confidence: float | None = None
    heat: str | None = None
    """The heat map over the whole original image: a grey PNG, in base64."""


def stored(regions: Iterable[Region]) -> list[str]:
    return [json.dumps(region._asdict()) for region in regions]


def regions_in(row: Iterable[str]) -> list[Region]:
    return [Region(**json.loads(text, object_hook=_with_tuples)) for text in row]


def _with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
