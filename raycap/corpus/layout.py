"""Finds the splits, tables and images of a corpus in the ROCOv2 layout."""

import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from raycap.corpus.corpus import DANGLING, Corpus, ImageFile, Split, natural
from raycap.corpus.tables import IMAGE_ENDINGS, image_id, read_captions, read_concepts, read_names
from raycap.errors import InputError, sample
from raycap.files import Place, address, find, info_of, is_local, locate, name_of
from raycap.outages import patiently

T = TypeVar("T")

SPLITS = ("train", "valid", "test")
NEW = "new"
_STAMPS = ("size", "mtime", "created", "ETag", "LastModified", "etag", "md5Hash", "updated")


def open_corpus(place: Place) -> Corpus:
    fs, root = _folder(place)
    location = address(place)
    paths = patiently(f"list {location}", lambda: fs.ls(root, detail=False))
    entries = {name.lower(): name for path in paths if (name := _last(path))}

    def table(stem: str, read: Callable[[Place], T]) -> T | None:
        found = [
            entries[name] for name in (f"{stem}.csv", f"{stem}.csv.gz", f"{stem}.tsv") if name in entries
        ]
        if len(found) > 1:
            raise InputError(f"{location} holds both {found[0]} and {found[1]}. Keep one.")
        if not found:
            return None
        return patiently(f"read {location}/{found[0]}", lambda: read(f"{location}/{found[0]}"))

    splits = {}
    for name in SPLITS:
        concepts, captions = (
            table(f"{name}_concepts", read_concepts),
            table(f"{name}_captions", read_captions),
        )
        folder = entries.get(name) or entries.get(f"{name}_images")
        files = _images(fs, f"{root}/{folder}") if folder else {}
        listed = {*(concepts or ()), *(captions or ())} or set(files)
        if listed:
            splits[name] = Split(
                ids=sorted(listed, key=natural),
                files={key: file for key, file in files.items() if key in listed},
                concepts=concepts or None,
                manual=table(f"{name}_concepts_manual", read_concepts) or None,
                captions=captions or None,
                unlisted=sorted(files.keys() - listed, key=natural),
            )
    if not splits:
        raise InputError(
            f"{location} is not a corpus. Expected the image folders train, valid and test, beside tables "
            "such as train_captions.csv and train_concepts.csv. "
            f"It holds: {sample(entries.values()) or 'nothing'}."
        )
    return Corpus(location, fs, splits, table("cui_mapping", read_names) or {})


def open_images(place: Place) -> Corpus:
    """A folder of unlabelled images, as a corpus with the one split `new`."""
    fs, root = _folder(place)
    files = _images(fs, root)
    if not files:
        raise InputError(f"{place} holds no images ({', '.join(IMAGE_ENDINGS)}).")
    others = [
        _last(file.path) for file in list_files(fs, root) if not file.path.lower().endswith(IMAGE_ENDINGS)
    ]
    return Corpus(address(place), fs, {NEW: Split(sorted(files, key=natural), files, unlisted=others)})


def list_files(fs: Any, folder: str, above: tuple[str, ...] = ()) -> Iterator[ImageFile]:
    """Every file below a folder, through links too, but for hidden ones and what macOS adds to archives."""
    for path, info in sorted(patiently(f"list {name_of(fs, folder)}", lambda: find(fs, folder)).items()):
        if any(part.startswith(".") or part == "__MACOSX" for part in path[len(folder) :].split("/")):
            continue
        if not (info.get("islink") and os.path.isdir(path)):
            yield stamped(fs, path, info)
        elif (target := os.path.realpath(path)) not in (visited := (*above, os.path.realpath(folder))):
            yield from (
                file._replace(path=path + file.path[len(target) :])
                for file in list_files(fs, target, visited)
            )


def stamped(fs: Any, path: str, info: dict[str, Any]) -> ImageFile:
    if info.get("islink") and is_local(fs):
        if not os.path.exists(path):
            return ImageFile(path, info["size"], DANGLING)
        info = fs.info(os.path.realpath(path))
    return ImageFile(path, info["size"], repr([info.get(key) for key in _STAMPS]))


def _folder(place: Place) -> tuple[Any, str]:
    fs, root = locate(place)
    fs.invalidate_cache()
    info = info_of(fs, root)
    if not (info and (info["type"] == "directory" or fs.isdir(root))):
        raise InputError(f"{place} is not a folder." if info else f"{place} does not exist.")
    return fs, root


def _last(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _images(fs: Any, folder: str) -> dict[str, ImageFile]:
    files: dict[str, ImageFile] = {}
    for file in list_files(fs, folder):
        if file.path.lower().endswith(IMAGE_ENDINGS):
            key = image_id(_last(file.path))
            if not key.isprintable():
                raise InputError(f"The name of {file.path!r} cannot be an ID. Rename the file.")
            if key in files:
                raise InputError(f"Two images have the ID {key}: {files[key].path} and {file.path}.")
            files[key] = file
    return files
