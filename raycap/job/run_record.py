"""Reads run.json, and refuses one that lacks a part."""

from typing import Any, NotRequired

from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict

from raycap.prompt_templates import escaped
from raycap.store.folder import Folder, Garbled

RUN = "run.json"
EVALUATION = "evaluation.json"
"""What `evaluate` leaves in its place. It has the same keys, and `EVALUATED`."""
EVALUATED = "evaluated"
EXPORTED = "raycap.run"
"""The store of an export."""
BY_PATIENT = "by_patient"
"""A run whose record lacks this key kept together only what a `group` column named."""
FAMILIAR = "familiar"
"""A run whose record lacks this key flags no image as unlike its training images."""
UNKNOWN_LABELS = "unknown_labels"
"""A run whose record lacks this key took every uncertain or blank label to be absent, by default."""
PLACEHOLDERS = "placeholders"
"""A run whose record lacks this key gave its captioners their prompts as they were written."""
_FIELDS_THEN = {
    **dict.fromkeys(
        ("caption", "explain", "train_captioner", "train_grpo", "train_joint", "train_mixer"), ""
    ),
    **dict.fromkeys(
        ("describe", "explain_vlm", "refine", "synthesize", "train_aligner", "train_fuser"), r"[A-Za-z_]\w*"
    ),
}
"""For each kind of step, the names that were fields of its prompt in such a run."""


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
    for step in record["job"]["steps"].values() if PLACEHOLDERS not in record else ():
        if (kept := _FIELDS_THEN.get(step.get("use"))) is not None and step.get("prompt"):
            step["prompt"] = escaped(step["prompt"], kept)
    if record.get("exported"):
        # Its paths start at the export's own folder, so that it can be moved.
        record["job"]["store"] = f"{run.address}/{EXPORTED}"
        for source in (each for step in record["steps"].values() for each in step["models"].values()):
            for part in (source, source.get("base")):
                if part and part["name"].startswith("./"):
                    part["name"] = run.address + part["name"][1:]
    return record


def is_scored(folder: Folder) -> bool:
    return folder.exists(RUN) or folder.exists(EVALUATION)


def read_scored(folder: Folder) -> dict[str, Any]:
    """The record of a run, or else of an evaluation."""
    return read_run(folder) if folder.exists(RUN) else folder.read_record(EVALUATION)


def damaged_run(run: Folder, how: str) -> Garbled:
    return Garbled(f"{run.address}/{RUN} is damaged ({how}). Running its job again writes it anew.")
