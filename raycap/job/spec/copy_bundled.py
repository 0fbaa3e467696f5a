"""Copies a bundled job out, to be edited."""

import os
from pathlib import Path

from raycap.errors import InputError
from raycap.job.spec.bundled import BUNDLED, bundled_job
from raycap.job.spec.files import files_of
from raycap.job.spec.json_schema import SCHEMA_FILE, schema_text


def copy_job(name: str, folder: Path) -> list[Path]:
    """The job first, then the files that it extends and the schema. No edited file is written over."""
    contents = {}
    for source in map(Path, files_of(bundled_job(name))):
        relative = Path(os.path.relpath(source, BUNDLED))
        # A part leaves fields to the job that extends it, so an editor would find fault with it.
        schema = "../" * (len(relative.parts) - 1) + SCHEMA_FILE
        header = "" if source.parent.name == "parts" else f"# yaml-language-server: $schema={schema}\n"
        contents[folder / relative] = header.encode() + source.read_bytes()
    try:
        for file, content in contents.items():
            if file.exists() and file.read_bytes() != content:
                raise InputError(f"{file} exists and differs, so nothing is copied. Name another folder.")
        contents[folder / SCHEMA_FILE] = schema_text().encode()
        for file, content in contents.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from error
    return list(contents)
