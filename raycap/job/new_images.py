"""The images that a command is given: folders, zips, tar shards, tables and single files, in any mix."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from os import PathLike
from typing import Any

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.columnar.natural_order import natural
from raycap.corpus.corpus import Corpus, Split
from raycap.corpus.layouts.discover import NEW, Studies, open_images
from raycap.corpus.layouts.listing import CONTAINERS, LISTS, PACKED_TARS, kind_of, last
from raycap.corpus.patients.headers import headers_of, patient_of
from raycap.corpus.stamps import stamped
from raycap.corpus.tables.columns import Columns
from raycap.corpus.tables.labels import image_id
from raycap.errors import InputError, sample
from raycap.files import Place, address, info_of, locate
from raycap.progress import Progress


def places_of(images: Place | Sequence[Place]) -> list[str]:
    places = [images] if isinstance(images, str | PathLike) else list(images)
    if not places or not all(isinstance(place, str | PathLike) for place in places):
        raise InputError(
            "Name at least one image file, folder or zip. "
            "For images in memory, give a table, or use raycap.load."
        )
    return list(map(str, places))


def new_images(
    images: Place | Sequence[Place],
    progress: Progress,
    studies: Studies | None = None,
    patients: Columns | None = None,
) -> Corpus:
    """`studies` and `patients` are as in `open_images`."""
    places = places_of(images)
    fs, collections, singles = locate(places[0])[0], [], []
    endings: tuple[str, ...] = CONTAINERS + PACKED_TARS
    # Among image files, as when a shell has expanded `*`, a table is a stray file and no list of paths.
    endings += LISTS if all(place.lower().endswith(endings + LISTS) for place in places) else ()
    for place in places:
        own, path = locate(place)
        if own.protocol != fs.protocol:
            raise InputError(f"{places[0]} and {place} are on different kinds of storage. Give them in turn.")
        if not (info := info_of(fs, path)):
            raise InputError(f"{place} does not exist.")
        if info["type"] == "directory" or fs.isdir(path) or path.lower().endswith(endings):
            collections.append(open_images(place, studies=studies, patients=patients))
        else:
            singles.append(stamped(fs, path, info))
    if singles:
        collections.append(_of_files(fs, address(places[0]), singles, bool(studies)))
        if patients:
            split = collections[-1].splits[NEW]
            headers = headers_of(fs, ([file] for file in split.files.values()))
            split.patients = {
                key: patient_of(file.path, header)
                for (key, file), header in zip(split.files.items(), headers, strict=True)
            }
    for note in (note for corpus in collections for note in corpus.notes):
        progress.say(f"Note: {note}")
    if others := [name for corpus in collections for name in corpus.splits[NEW].unlisted]:
        progress.say(
            f"Warning: {len(others):,} files are of no image type that raycap reads: {sample(others)}"
        )
    parts = [corpus.splits[NEW] for corpus in collections]
    passed_over = [name for corpus in collections for name in corpus.without_pixels]
    if not any(part.ids for part in parts):
        raise InputError(f"These are DICOM objects with no pixels, such as reports: {sample(passed_over)}.")
    if len(collections) == 1:
        return collections[0]
    if len({str(corpus.fs.protocol) for corpus in collections}) > 1:
        raise InputError(
            f"The images of {sample(places)} are on different kinds of storage. Give them in turn."
        )
    fs, storage = collections[0].fs, collections[0].storage
    rows = ((key, part.images_of(key)) for part in parts for key in part.ids)
    split = _split(fs, rows, bool(studies))
    split.patients = {key: own for part in parts for key, own in (part.patients or {}).items()} or None
    tables = [each for corpus in collections for each in corpus.tables]
    return Corpus(
        address(places[0]), fs, {NEW: split}, without_pixels=passed_over, tables=tables, storage=storage
    )


def _of_files(fs: Any, place: str, files: Sequence[ImageFile], as_studies: bool) -> Corpus:
    passed_over = {file for file in files if kind_of(fs, file) == "without pixels"}
    named = _named(fs, [file for file in files if file not in passed_over])
    split = _split(fs, ((key, [file]) for key, file in named), as_studies)
    notes = ["Each file is taken for a study. To group them, give a folder of study folders."] * as_studies
    return Corpus(place, fs, {NEW: split}, {}, notes, [file.shown(fs) for file in passed_over])


def _split(fs: Any, rows: Iterable[tuple[str, Sequence[ImageFile]]], as_studies: bool) -> Split:
    views: dict[str, Sequence[ImageFile]] = {}
    for key, files in rows:
        if (first := views.setdefault(key, files)[0]) != files[0]:
            noun = "studies" if as_studies else "images"
            raise InputError(f"Two {noun} have the ID {key}: {first.shown(fs)} and {files[0].shown(fs)}.")
    firsts = {key: files[0] for key, files in views.items()}
    return Split(sorted(views, key=natural), firsts, views=views if as_studies else None)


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
