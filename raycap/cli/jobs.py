"""`raycap jobs`."""

from pathlib import Path
from typing import Annotated

import typer

from raycap.cli.shared.options_and_output import Json, print_json, print_table, reported
from raycap.errors import InputError
from raycap.job.spec.bundled import bundled_job, bundled_jobs, description_of


def jobs(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Show this job's file.")] = None,
    copy: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Copy the job there, with the files that it extends."),
    ] = None,
    as_json: Json = False,
) -> None:
    """List the bundled jobs, or show or copy one. `raycap run NAME` runs one as it is."""
    with reported(as_json):
        if name is None:
            if copy is not None:
                raise InputError(f"Name the job to copy, as in `raycap jobs quick --copy {copy}`.")
            _list(as_json)
        elif copy is None:
            _show(name, as_json)
        else:
            _copy(name, copy, as_json)


def _list(as_json: bool) -> None:
    described = {name: description_of(file) for name, file in bundled_jobs().items()}
    if as_json:
        print_json({"jobs": described})
    else:
        print_table(("job", "description"), described.items())


def _show(name: str, as_json: bool) -> None:
    file = bundled_job(name)
    if as_json:
        print_json({"job": str(file), "text": file.read_text("utf-8")})
    else:
        print(file.read_text("utf-8"), end="")


def _copy(name: str, folder: Path, as_json: bool) -> None:
    from raycap.job.spec.copy_bundled import copy_job

    files = [str(file) for file in copy_job(name, folder.expanduser())]
    if as_json:
        print_json({"job": files[0], "files": files})
    else:
        print(*files, sep="\n")
