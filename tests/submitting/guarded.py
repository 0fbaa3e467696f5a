"""The local disk as `guarded://`, which like an object store serves only a process that has its key."""

import os
import shutil

from fsspec.implementations.local import LocalFileSystem

VARIABLE = "GUARDED_KEY"


class Guarded(LocalFileSystem):
    protocol = "guarded"

    def __init__(self, **options):
        if VARIABLE not in os.environ:
            raise PermissionError("no credentials")
        super().__init__(**options)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("guarded://"))


def install(folder):
    """For processes that have `folder` on their PYTHONPATH."""
    (record := folder / "guarded-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: guarded\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[fsspec.specs]\nguarded = guarded.Guarded\n")
    shutil.copy(__file__, folder)
    return folder
