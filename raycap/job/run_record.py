"""Reads run.json, and refuses one that lacks a part."""

from typing import Any, NotRequired

from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict

from raycap.store.folder import Folder, Garbled

RUN = "run.json"


class _Source(TypedDict):
    name: str
    revision: NotRequired[str | None]


class _Step(TypedDict):
    fit: str | None
    rows: dict[str, str]
    models: dict[str, _Source]


class _Job(TypedDict):
    steps: dict[str, dict[str, Any]]


class _Run(TypedDict):
    job: _Job
    steps: dict[str, _Step]


_SHAPE = TypeAdapter(_Run)


def read_run(run: Folder) -> dict[str, Any]:
    record = run.read_record(RUN)
    try:
        _SHAPE.validate_python(record)
    except ValidationError as error:
        first = error.errors()[0]
        raise damaged_run(run, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    return record


def damaged_run(run: Folder, how: str) -> Garbled:
    return Garbled(f"{run.address}/{RUN} is damaged ({how}). Running its job again writes it anew.")
