"""Tells from a file's listing, without reading it, whether its content may have changed."""

import os
from hashlib import md5
from typing import Any

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.columnar.local_stamps import DANGLING, INODE, local_stamp
from raycap.files import info_of, is_local, name_of
from raycap.storage_retries import StorageError

# The Hugging Face hub lists no times, but the hash of each file as its `blob_id`.
_HASHES = ("ETag", "etag", "md5Hash", "blob_id")
_LISTED = ("size", "mtime", "created", "LastModified", "updated", *_HASHES)


def stamped(fs: Any, path: str, info: dict[str, Any]) -> ImageFile:
    if not is_local(fs):
        stamp = " ".join(str(info[key]) for key in _LISTED if info.get(key) is not None)
        return ImageFile(path, info["size"], f"{stamp} ")
    try:
        stat = os.stat(path)
    except OSError:
        return ImageFile(path, info["size"], DANGLING)
    return ImageFile(path, stat.st_size, local_stamp(stat))


def matches_listed_hash(file: ImageFile, content: bytes) -> bool:
    """S3 lists the MD5 of most objects, which saves asking it again."""
    return md5(content, usedforsecurity=False).hexdigest() in file.stamp


def require_unchanged(fs: Any, file: ImageFile, listed_here: bool) -> None:
    """Call it after reading. Some network file systems number their files anew on each machine."""
    if file.stamp == DANGLING:
        return
    if (info := info_of(fs, file.path)) is None:
        same = False
    elif is_local(fs):
        stamps = stamped(fs, file.path, info).stamp, file.stamp
        same = len({each if listed_here else each.partition(INODE)[0] for each in stamps}) == 1
    else:
        # A server gives its times in one form in a listing, and in another for one file.
        hashes = (str(info[key]).strip('"') for key in _HASHES if info.get(key))
        same = file.stamp.startswith(f"{info['size']} ") and all(each in file.stamp for each in hashes)
    if not same:
        raise StorageError(
            f"{name_of(fs, file.path)} has changed since the job began, so what was read from it is not "
            "stored. Run the job again once the files are as they should be."
        )
