"""Prompts with `{name}` fields. Other braces are plain text, and `{{name}}` gives `{name}`."""

import re

from pydantic import AfterValidator

from raycap.errors import InputError, suggest

_FIELD = re.compile(r"\{(\{[A-Za-z_]\w*\})\}|\{([A-Za-z_]\w*)\}")


def fields_of(template: str) -> set[str]:
    return {name for _, name in _FIELD.findall(template) if name}


def fill(template: str, /, **values: str) -> str:
    """In one pass, so a value that looks like a field stays as it is."""
    if unknown := fields_of(template) - values.keys():
        raise InputError(_no_such_field(min(unknown), *values))
    return _FIELD.sub(lambda found: found[1] or values[found[2]], template)


def template_of(*fields: str) -> AfterValidator:
    """For `Annotated`: a template that may use these fields and no others."""

    def known(template: str | None) -> str | None:
        if unknown := fields_of(template or "") - set(fields):
            raise ValueError(_no_such_field(min(unknown), *fields))
        return template

    return AfterValidator(known)


def _no_such_field(name: str, *fields: str) -> str:
    return f"this prompt has no field {{{name}}}. {suggest(name, fields)}"
