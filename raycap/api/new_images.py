"""The images that a command is given: folders, zips, Parquet files and single files, in any mix."""

import posixpath
from collections.abc import Iterator, Sequence
from os import PathLike
from typing import Any

from raycap.corpus.corpus import Corpus, ImageFile, Split, natural
from raycap.corpus.layouts.discover import NEW, open_images
from raycap.corpus.layouts.listing import last
from raycap.corpus.stamps import stamped
from raycap.corpus.tables.labels import image_id
from raycap.errors import InputError, sample
from raycap.files import Place, address, info_of, locate
from raycap.progress import Progress


def places_of(images: Place | Sequence[Place]) -> list[str]:
    places = [images] if isinstance(images, str | PathLike) else list(images)
    if not places or not all(isinstance(place, str | PathLike) for place in places):
        raise InputError(
            "Name at least one image file, folder or zip. For images in memory, use raycap.load."
        )
    return list(map(str, places))


def new_images(images: Place | Sequence[Place], progress: Progress) -> Corpus:
    places = places_of(images)
    fs, collections, singles = locate(places[0])[0], [], []
    for place in places:
        own, path = locate(place)
        if own.protocol != fs.protocol:
            raise InputError(f"{places[0]} and {place} are on different kinds of storage. Give them in turn.")
        if not (info := info_of(fs, path)):
            raise InputError(f"{place} does not exist.")
        if info["type"] == "directory" or fs.isdir(path) or path.lower().endswith((".zip", ".parquet")):
            collections.append(open_images(place))
        else:
            singles.append(stamped(fs, path, info))
    for note in (note for corpus in collections for note in corpus.notes):
        progress.say(f"Note: {note}")
    if others := [name for corpus in collections for name in corpus.splits[NEW].unlisted]:
        progress.say(
            f"Warning: {len(others):,} files are of no image type that raycap reads: {sample(others)}"
        )
    if len(places) == 1 and collections:
        return collections[0]
    files: dict[str, ImageFile] = {}
    listed = (pair for corpus in collections for pair in corpus.splits[NEW].files.items())
    for key, file in (*listed, *_named(fs, singles)):
        if (first := files.setdefault(key, file)) != file:
            raise InputError(f"Two images have the ID {key}: {first.shown(fs)} and {file.shown(fs)}.")
    passed_over = [name for corpus in collections for name in corpus.without_pixels]
    split = Split(sorted(files, key=natural), files)
    return Corpus(address(places[0]), fs, {NEW: split}, without_pixels=passed_over)


def _named(fs: Any, files: Sequence[ImageFile]) -> Iterator[tuple[str, ImageFile]]:
    """By their stems or, where those repeat, by their paths from the folder that holds them all."""
    paths = {image_id(file.path) for file in files}
    repeat = len(set(map(last, paths))) < len(paths)
    top = posixpath.commonpath(list(map(posixpath.dirname, paths))) if repeat else ""
    for file in files:
        key = image_id(file.path[len(top) :].lstrip("/") if repeat else last(file.path))
        if not key.isprintable():
            raise InputError(f"The name of {file.shown(fs)!r} cannot be an ID. Rename the file.")
        yield key, file
