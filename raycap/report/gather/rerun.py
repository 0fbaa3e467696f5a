"""What it takes to run a job again: its file, every setting with its default, and the date and versions."""

import json
import platform
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

import raycap
from raycap.job.own_code import recorded_job
from raycap.job.run_record import EVALUATED
from raycap.job.spec.files import job_text
from raycap.report.render.examples import clipped
from raycap.report.render.page import Rerun, Setting
from raycap.store.folder import Folder, Garbled
from raycap.store.results import fingerprint

ENVIRONMENT = "environment.json"

_PACKAGES = ("torch", "ray", "transformers", "timm", "peft", "deepspeed", "numpy", "pillow", "pydicom")
_JOB_CHARACTERS, _STEPS = 50_000, 100
_NOT_SETTINGS = ("data", "steps", "sweep", "use", "format")
# A URL's login and query may be secrets.
_URL = re.compile(r"://(?:[^/\s]*@)?([^\s?'\"]*)(?:\?[^\s'\"]*)?")


def record_environment(out: Folder, record: Mapping[str, Any], computed: bool) -> None:
    """Notes when and with what a run finished, unless it only found again what the folder held."""
    if computed or environment_of(out, record) is None:
        versions = {"raycap": raycap.__version__, "Python": platform.python_version()}
        for name in _PACKAGES:
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name)
        finished = datetime.now(UTC).isoformat(timespec="seconds")
        system = f"{platform.system()} {platform.machine()}"
        noted = {"run": fingerprint(record), "finished": finished, "system": system, "versions": versions}
        out.write_record(ENVIRONMENT, noted)


def environment_of(out: Folder, record: Mapping[str, Any]) -> dict[str, Any] | None:
    """None for a run that noted none."""
    with suppress(FileNotFoundError, Garbled):
        if (noted := out.read_record(ENVIRONMENT)).get("run") == fingerprint(record):
            return noted
    return None


def rerun_of(out: Folder, record: Mapping[str, Any]) -> Rerun:
    document = {field: value for field, value in record["job"].items() if field not in ("data", "sweep")}
    text, noted = _without_secrets(job_text(document).decode()), environment_of(out, record) or {}
    models = {
        (_without_secrets(source["name"]), source.get("revision"))
        for step in record["steps"].values()
        for source in step["models"].values()
    }
    return Rerun(
        command=_command(out, record),
        job=clipped(text, _JOB_CHARACTERS),
        is_whole=len(text) <= _JOB_CHARACTERS,
        finished=f"{noted['finished'][:16].replace('T', ' ')} UTC" if noted else None,
        system=noted.get("system"),
        versions=noted.get("versions") or {"raycap": record.get("raycap", "unknown")},
        models=sorted(models, key=str),
        own_code=any(step.get("code") for step in record["steps"].values()),
        settings=dict(list(settings_of(record).items())[: _STEPS + 1]),
    )


def _command(out: Folder, record: Mapping[str, Any]) -> str:
    ending = ["--data", "CORPUS", "--out", f"runs/{out.name}"]
    if not (about := record.get(EVALUATED)):
        return shlex.join(["raycap", "run", "job.yaml", *ending])
    return shlex.join(["raycap", "evaluate", "RUN", *ending, *about["options"]])


def settings_of(record: Mapping[str, Any]) -> dict[str, tuple[str, list[Setting]]]:
    """By step, its kind and settings. The job's own are under "". A user's step has only those given."""
    job, found = recorded_job(record), {}
    found[""] = "", list(_settings(job))
    for name, step in job.steps.items():
        given = record["job"]["steps"][name]
        if name in record.get("own_steps", {}):
            own = [
                Setting(field, _shown(value), None, "") for field, value in given.items() if field != "use"
            ]
        else:
            own = list(_settings(step))
        found[name] = str(given["use"]), own
    return found


def _settings(block: BaseModel, usual: BaseModel | None = None, path: str = "") -> Iterator[Setting]:
    """`usual` is the block's own default, whose values may differ from those that its class gives."""
    for name, info in type(block).model_fields.items():
        if path or name not in _NOT_SETTINGS:
            value = getattr(block, name)
            default = getattr(usual, name) if usual else info.get_default(call_default_factory=True)
            if isinstance(value, BaseModel):
                yield from _settings(
                    value, default if type(default) is type(value) else None, f"{path}{name}."
                )
            else:
                known = None if info.is_required() and not usual else _shown(default)
                yield Setting(path + name, _shown(value), known, " ".join((info.description or "").split()))


def _shown(value: Any) -> str:
    plain = to_jsonable_python(value)
    text = plain if isinstance(plain, str) and plain else json.dumps(plain, ensure_ascii=False)
    return clipped(_without_secrets(text), 300)


def _without_secrets(text: str) -> str:
    return _URL.sub(r"://\1", text)
