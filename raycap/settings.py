"""The base of every typed block of a job file."""

import json
from collections.abc import Iterator
from dataclasses import is_dataclass
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic.fields import FieldInfo
from pydantic_core import PydanticCustomError, to_jsonable_python

from raycap.errors import suggest

Precision = Literal["auto", "fp32", "bf16", "native"]
ServingPrecision = Literal[Precision, "int8", "fp8"]
"""For a model that is not being trained."""
Quantize = Literal["nf4", "int8"]
"""How a language model's frozen weights are held."""


class Unhashed:
    """Marks a field, in `Annotated`, whose value stays out of fingerprints."""


SPEED_ONLY = Unhashed()


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_mistakes(cls, given: Any) -> Any:
        for name, value in given.items() if isinstance(given, dict) else ():
            if name not in cls.model_fields:
                context = {"field": str(name), "hint": suggest(name, cls.model_fields)}
                raise PydanticCustomError("field", "unknown field. {hint}", context)
            # pydantic would take YAML's `yes` or `on` for the number 1.
            kinds = {cls.model_fields[name].annotation, *get_args(cls.model_fields[name].annotation)}
            if isinstance(value, bool) and bool not in kinds and kinds & {int, float}:
                raise PydanticCustomError("field", "needs a number, not true or false", {"field": name})
        return given

    def identity(self) -> dict[str, Any]:
        """The values that determine a result.

        Values at their default are left out, so that a release can add a setting without orphaning
        stored results. Changing a default therefore needs a new step version.
        """
        values = {}
        for name, field in type(self).model_fields.items():
            if any(isinstance(mark, Unhashed) for mark in marks_of(field)):
                continue
            value = _identity(getattr(self, name))
            if field.is_required() or value != _identity(field.get_default(call_default_factory=True)):
                values[name] = value
        return values


def marks_of(field: FieldInfo) -> Iterator[Any]:
    """Also those that stand inside its type, as in `Annotated[str, MARK] | None`."""

    def inside(annotation: Any) -> Iterator[Any]:
        yield from getattr(annotation, "__metadata__", ())
        for part in get_args(annotation):
            yield from inside(part)

    yield from field.metadata
    yield from inside(field.annotation)


def _identity(value: Any) -> Any:
    """In a form that JSON can hold, whichever type a user's step has given the setting."""
    if isinstance(value, Settings):
        return value.identity()
    if isinstance(value, set | frozenset):
        return sorted(map(_identity, value), key=json.dumps)
    if isinstance(value, list | tuple):
        return list(map(_identity, value))
    if isinstance(value, BaseModel) or is_dataclass(value):
        return _identity(vars(value))
    if isinstance(value, dict):
        return {str(to_jsonable_python(key)): _identity(each) for key, each in value.items()}
    return to_jsonable_python(value)
