"""Reads one shard's image files and decodes them. It may run in another process than the model."""

import socket
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from typing import Any, NamedTuple

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import in_stored_order
from raycap.corpus.image_tables.stretches import Stretches
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import UnexpectedVolume
from raycap.corpus.stamps import matches_listed_hash, require_unchanged
from raycap.errors import InputError, RaycapError
from raycap.files import is_local, locate
from raycap.pipeline.lots import Files
from raycap.pipeline.pictures import Packer, Pictures
from raycap.store.manifest import joined_digest

# An object store answers each request slowly, and many at once.
_REQUESTS = 8


class Read(NamedTuple):
    pictures: Pictures
    rejects: dict[str, str]
    digests: dict[str, str]
    decoding: float
    """The CPU seconds that it took."""


@dataclass
class Reading:
    corpus: str
    listed_on: str
    files: Files
    packer: Packer
    with_digests: bool

    def __call__(self) -> Read:
        (fs, _), listed = locate(self.corpus), self.files.by_id()
        unsure = {file.path: file for files in listed.values() for file in files}
        digests: dict[ImageFile, str] = {}
        seconds: list[float] = []
        # Only a few of a study's files may be read, and the others would be fetched in vain.
        stretches = Stretches(fs, (files[0] for files in listed.values() if len(files) == 1))

        def content_of(file: ImageFile) -> bytes:
            content = stretches.content_of(file)
            if self.with_digests:
                digests[file] = sha256(content).hexdigest()
            if not file.inside and not is_local(fs) and matches_listed_hash(file, content):
                unsure.pop(file.path, None)
            return content

        def decoded(key: str) -> Any:
            began = time.thread_time()
            try:
                return self.packer.decoded(listed[key], content_of)
            except Unreadable as reason:
                return str(reason)
            except MemoryError:
                raise RaycapError(
                    f"Ran out of memory while reading the image {key}. Give the job more memory or fewer "
                    "workers, and run it again: finished work is kept."
                ) from None
            except UnexpectedVolume:
                raise InputError(
                    f"The image {key} is a volume, which raycap could not tell beforehand. Set `views: 4` "
                    "in the step `decode`, or give it as a file whose name ends in .dcm or .nii."
                ) from None
            finally:
                seconds.append(time.thread_time() - began)

        order = in_stored_order({key: files[0] for key, files in listed.items() if files}, listed)
        with ThreadPoolExecutor(_REQUESTS) as pool:
            each: Any = map if is_local(fs) else pool.map
            images = dict(zip(order, each(decoded, order), strict=True))
            # The shard is stored under the fingerprint of the files as they were listed.
            here = self.listed_on == socket.gethostname()
            list(each(partial(require_unchanged, fs, listed_here=here), unsure.values()))
        rejects = {key: images[key] for key in listed if isinstance(images[key], str)}
        ids = [key for key in listed if key not in rejects]
        joined = {
            key: joined_digest([digests[file] for file in files], self.files.studies is not None)
            for key, files in (listed.items() if self.with_digests else ())
            if all(file in digests for file in files)
        }
        return Read(self.packer.packed(ids, [images[key] for key in ids]), rejects, joined, sum(seconds))
