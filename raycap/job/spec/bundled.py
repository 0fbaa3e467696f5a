"""The job files that come with raycap."""

import re
from itertools import takewhile
from pathlib import Path

from raycap.errors import InputError, suggest

_PACKAGE = Path(__file__).parents[2]
# A checkout keeps its jobs beside the package, and a wheel inside it.
BUNDLED = _PACKAGE / "jobs" if (_PACKAGE / "jobs").is_dir() else _PACKAGE.parent / "jobs"


def bundled_jobs() -> dict[str, Path]:
    """By name, such as `quick` or `ds4dh/rag`. A file in parts/ is no job by itself."""
    files = sorted(BUNDLED.rglob("*.yaml"), key=lambda file: (len(file.parts), file))
    return {
        file.relative_to(BUNDLED).with_suffix("").as_posix(): file
        for file in files
        if file.parent.name != "parts"
    }


def bundled_job(name: str) -> Path:
    jobs = bundled_jobs()
    if name not in jobs:
        raise InputError(f"There is no bundled job '{name}'. {suggest(name, jobs)}")
    return jobs[name]


def description_of(file: Path) -> str:
    """The first sentence of its opening comment."""
    comment = takewhile(lambda line: line.startswith("#"), file.read_text("utf-8").splitlines())
    return re.split(r"(?<=\.) ", " ".join(line.lstrip("# ") for line in comment))[0]
