"""What `--set` may change in a finished run's job: only what leaves each image's result as it is."""

from collections.abc import Mapping
from typing import Any

from raycap.errors import InputError, suggest
from raycap.job.spec.files import overridden
from raycap.job.spec.schema import Job
from raycap.settings import SPEED_ONLY, marks_of
from raycap.steps.core.contract import Step

OF_THE_JOB = ("device", "shard_size", "keep_rows", "max_rejects")


def with_speed_settings(
    document: Mapping[str, Any], job: Job, overrides: Mapping[str, Any]
) -> dict[str, Any]:
    """`job` is the document's, and must hold the real class of each step that is changed."""
    for path in overrides:
        name, *inner = path.removeprefix("steps.").split(".")
        if name in OF_THE_JOB and name not in job.steps:
            continue
        if name not in job.steps:
            hint = suggest(name, [*job.steps, *OF_THE_JOB])
            raise InputError(f"--set {path}: predicting has no step or setting '{name}'. {hint}")
        if not inner or inner[0] not in (free := _free_fields(job.steps[name])):
            raise InputError(
                f"--set {path} would change what the run predicts. Of '{name}', only these can be set: "
                f"{', '.join(free) or 'none'}. To change anything else, run the job again."
            )
    return overridden(document, overrides)


def _free_fields(step: Step) -> list[str]:
    """`use` and `repeat` are in no fingerprint either, but they say which steps there are."""
    fields = type(step).model_fields
    return [name for name in fields if SPEED_ONLY in marks_of(fields[name]) and name not in ("use", "repeat")]
