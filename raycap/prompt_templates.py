"""Prompts with `{name}` fields. Other braces are plain text, and `{{name}}` gives `{name}`."""

import re
from collections.abc import Mapping

from pydantic import AfterValidator

from raycap.errors import InputError, suggest

_NAME = r"[^\W\d]\w*(?:[ -]\w+)*"
_FIELD = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")
_BLANK = "none"


def fields_of(template: str) -> set[str]:
    return {name for _, name in _FIELD.findall(template) if name}


def fill(template: str, /, **values: str) -> str:
    """In one pass, so a value that looks like a field stays as it is."""
    if unknown := fields_of(template) - values.keys():
        raise InputError(_no_such_field(min(unknown), *values))
    return _FIELD.sub(lambda found: found[1] or values[found[2]], template)


def as_values(text: Mapping[str, str]) -> dict[str, str]:
    """A study's own text for `fill`: each on one line, so that it cannot pass for another part."""
    return {name: " ".join(value.split()) or _BLANK for name, value in text.items()}


def escaped(text: str, kept: str = "") -> str:
    """The template that gives this very text, but for the fields whose names match the pattern `kept`."""
    return re.sub(rf"\{{(?!(?:{kept})\}}){_NAME}\}}", r"{\g<0>}", text)


def template_of(*fields: str) -> AfterValidator:
    """For `Annotated`: a template that may use these fields and no others."""

    def known(template: str | None) -> str | None:
        if unknown := fields_of(template or "") - set(fields):
            raise ValueError(_no_such_field(min(unknown), *fields))
        return template

    return AfterValidator(known)


def _no_such_field(name: str, *fields: str) -> str:
    return f"this prompt has no field {{{name}}}. {suggest(name, fields)}"
