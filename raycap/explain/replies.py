"""AUEB's explanation: a vision-language model is asked for boxes, and its reply is checked."""

import json
import re
from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from raycap.explain.regions import Region
from raycap.explain.terms import Term
from raycap.prompt_templates import fill

PROMPT = """\
Locate some terms in this radiology image.

Its caption, as a JSON string: {caption}
The terms, as a JSON list: {terms}

Reply with a JSON list and nothing else. Give each term one entry of this form:
{"term": "the term, spelt as above", "box": [left, top, right, bottom], "uncertain": false}

Coordinates run from 0 at the image's top left corner to {scale} at its right and bottom edges. Make each \
box as small as the thing allows. A thing that appears in several places may have an entry for each. If you \
cannot make a thing out, give the likeliest area and set "uncertain" to true."""

_MOST_ENTRIES = 100


class BadReply(Exception):
    """Its message says what is wrong, and quotes nothing of the reply."""


class _Entry(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    term: str
    box: list[float] = Field(min_length=4, max_length=4)
    uncertain: bool = False


_ENTRIES: TypeAdapter[list[_Entry]] = TypeAdapter(
    Annotated[list[_Entry], Field(min_length=1, max_length=_MOST_ENTRIES)]
)


def question(template: str, caption: str, terms: Sequence[Term], scale: int) -> str:
    quoted, listed = (
        json.dumps(each, ensure_ascii=False) for each in (caption, [term.text for term in terms])
    )
    return fill(template, caption=quoted, terms=listed, scale=str(scale))


def regions_from(reply: str, terms: Sequence[Term], scale: int) -> list[Region]:
    """Raises `BadReply` unless every entry is a box inside the image, for a term that was asked."""
    asked, regions = {term.text.casefold(): term for term in terms}, []
    for entry in _entries(reply):
        if (term := asked.get(entry.term.strip().casefold())) is None:
            raise BadReply("the reply names a term that was not asked")
        left, top, right, bottom = (edge / scale for edge in entry.box)
        if not (0 <= left < right <= 1 and 0 <= top < bottom <= 1):
            raise BadReply(f"a box is empty, or lies outside 0 to {scale}")
        if scale > 10 and max(entry.box) <= 1:
            raise BadReply(f"a box is in shares of the image, and `scale` is {scale}")
        regions.append(
            Region(term.text, (left, top, right, bottom), False, entry.uncertain, None, term.cui, "vlm")
        )
    return list(dict.fromkeys(regions))


def _entries(reply: str) -> list[_Entry]:
    """Models wrap their JSON in a code fence, a sentence or an object, and may give one entry bare."""
    start = re.search(r'\[\s*[{\]]|\{\s*"', reply)
    try:
        value, _ = json.JSONDecoder().raw_decode(reply, start.start() if start else 0)
    except (ValueError, RecursionError):
        raise BadReply("the reply is not JSON, or was cut off at max_tokens") from None
    if isinstance(value, dict):
        value = next(iter(value.values())) if len(value) == 1 else [value]
    try:
        return _ENTRIES.validate_python(value)
    except ValidationError:
        raise BadReply("the reply is not a list of entries with a term and a box of four numbers") from None
