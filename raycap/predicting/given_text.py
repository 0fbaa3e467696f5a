"""Matches the text that a program gives with an image to the placeholders of a run's prompts."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from raycap.corpus.extra.headers import header_value, tag_named
from raycap.corpus.extra.tables import plain
from raycap.errors import InputError, suggest
from raycap.predicting.given_images import Content, start_of


def with_text(content: Content, given: Mapping[str, Any], fields: Sequence[str]) -> Content:
    """As in a corpus, names match whatever their case, and a DICOM header stands in for a missing one."""
    if not isinstance(given, Mapping):
        raise InputError(f"An image's text is a dict from placeholders to text, not {type(given).__name__}.")
    for name in map(str, given):
        if plain(name) not in map(plain, fields):
            hint = suggest(name, fields) if fields else "Its prompts have none."
            raise InputError(f"The run has no placeholder '{name}'. {hint}")
    values = {plain(str(name)): _as_text(value) for name, value in given.items()}
    text = {}
    for name in fields if not content.error else ():
        if (value := values.get(plain(name))) is None and (value := _in_header(content, name)) is None:
            raise InputError(
                f"The run's prompt has {{{name}}}, and {content.id} comes with no {name}. If it has none, "
                "give an empty text."
            )
        text[name] = value
    return content._replace(text=text)


def _as_text(value: Any) -> str:
    """A data frame has None or NaN in a blank cell."""
    return "" if value is None or value != value else str(value)


def _in_header(content: Content, name: str) -> str | None:
    if (tag := tag_named(name)) is None:
        return None
    values = (header_value(tag, partial(start_of, file)) for file in content.files)
    return next((each for each in values if each is not None), None)
