"""Tar shards as WebDataset has them: the files of one sample share their name, up to its first dot."""

import json
import posixpath
from collections import Counter, defaultdict
from functools import partial
from typing import IO, Any, NamedTuple

import pyarrow as pa

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.image_tables.image_table import ImageTable
from raycap.corpus.image_tables.parsed import text_column
from raycap.corpus.image_tables.spans import Span
from raycap.corpus.image_tables.tar_members import members_in
from raycap.corpus.layouts.listing import Files
from raycap.corpus.layouts.walking import STRAY
from raycap.corpus.tables.labels import IMAGE_ENDINGS, image_id
from raycap.corpus.tables.rows import MAX_ROW
from raycap.errors import InputError, sample
from raycap.files import is_local, reading
from raycap.storage_retries import patiently

# The column that a sample's file of each ending fills. A JSON object fills one for each of its fields.
_COLUMNS = {"txt": "text", "text": "text", "caption": "caption", "cls": "label", "json": "json"}
# An object store answers each request slowly, so reading through small images is cheaper than skipping them.
_READ_AHEAD = 2**22


class Shard(NamedTuple):
    table: ImageTable
    others: Files
    """The members that belong to no sample, such as a table of labels."""


def is_shard(name: str) -> bool:
    return name.lower().endswith(".tar")


def read_shard(fs: Any, path: str, file: ImageFile, labelled: bool) -> Shard:
    """With `labelled`, an image that lacks the text or JSON that the others have is left out."""
    shown = file.shown(fs)
    images, others, contents = patiently(f"read {shown}", partial(_scanned, fs, file))
    stems = [image_id(name) for name, _ in images]
    known, sizes, fields = set(stems), Counter(map(_key, stems)), defaultdict[str, dict[str, Any]](dict)
    # A name may have dots of its own, as a DICOM UID does, so an image's whole stem goes first.
    for name, content in contents.items():
        if (
            key := stem if (stem := name.rpartition(".")[0]) in known else _key(name)
        ) in known or key in sizes:
            fields[key] |= _fields(f"{shown}/{name}", name[len(key) + 1 :], content)
            del others[name]
    keys = [stem if stem in fields or _key(stem) in known else _key(stem) for stem in stems]
    table, kept, bare = ImageTable(path, shown, pa.table({}), [], []), [], []
    for (name, member), key, stem in zip(images, keys, stems, strict=True):
        if labelled and fields and key not in fields:
            bare.append(name)
            continue
        kept.append(key if key in fields else stem)
        table.images.append(member)
        table.names.append(key if key in fields and sizes[key] == 1 else name)
    if bare:
        table.notes.append(
            f"{len(bare):,} images in {shown} have no text or JSON, and are left out: {sample(bare)}"
        )
    header = dict.fromkeys(name for record in fields.values() for name in record)
    columns = {name: text_column([fields.get(key, {}).get(name) for key in kept]) for name in header}
    table.has_studies = len(set(kept)) < len(set(table.names))
    table.columns = pa.table({"study": text_column(kept)} | columns if table.has_studies else columns)
    return Shard(table, others)


def _scanned(fs: Any, file: ImageFile) -> tuple[list[tuple[str, ImageFile]], Files, dict[str, bytes]]:
    """The images, the other members, and the content of those that may describe an image."""
    images, others, contents, shown = [], Files(), {}, file.shown(fs)
    with reading(shown), open_container(fs, file.path) as opened:
        for name, offset, size in members_in(opened, file.size, shown):
            name = posixpath.normpath(name).lstrip("/") if "./" in name or name[:1] == "/" else name
            if STRAY.search(name):
                continue
            member = ImageFile(file.path, size, file.stamp, Span(offset, name))
            if (lower := name.lower()).endswith(IMAGE_ENDINGS):
                images.append((name, member))
                continue
            others[name] = member
            if lower.rpartition(".")[2] in _COLUMNS and size <= MAX_ROW:
                opened.seek(offset)
                contents[name] = opened.read(size)
    return images, others, contents


def open_container(fs: Any, path: str) -> IO[bytes]:
    """For one pass from its start to its end."""
    return open(path, "rb") if is_local(fs) else fs.open(path, "rb", block_size=_READ_AHEAD)


def _key(name: str) -> str:
    dot = name.find(".", name.rfind("/") + 1)
    return name if dot < 0 else name[:dot]


def _fields(shown: str, ending: str, content: bytes) -> dict[str, Any]:
    """`ending` may have a column's name before it, as in `caption.txt` or `cuis.json`."""
    own, _, kind = ending.rpartition(".")
    try:
        text = content.decode("utf-8-sig")
        value = json.loads(text) if kind.lower() == "json" else text.replace("\r\n", "\n").strip()
    except (ValueError, RecursionError) as error:
        what = "UTF-8 text" if isinstance(error, UnicodeError) else "JSON"
        raise InputError(f"{shown} is not {what}: {error}.") from None
    return value if isinstance(value, dict) else {own or _COLUMNS[kind.lower()]: value}
