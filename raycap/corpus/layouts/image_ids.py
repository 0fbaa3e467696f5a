"""Gives images their IDs, and finds the image of each ID that a table lists."""

import posixpath
from collections.abc import Collection, Iterator

from raycap.corpus.layouts.listing import Files, Tree, last
from raycap.corpus.tables.labels import IMAGE_ENDINGS, SCAN_ENDINGS, image_id
from raycap.errors import InputError


def by_own_names(tree: Tree, images: Files, depth: int = 0) -> Files:
    """By their stems or, where folders repeat those, by their paths without the first `depth` parts."""
    paths = _distinct(tree, images)
    stems = {last(path).strip(): images[name] for path, name in paths.items()}
    if len(stems) < len(paths):
        stems = {path.split("/", depth)[-1]: images[name] for path, name in paths.items()}
    for key, file in stems.items():
        if not key.isprintable():
            raise InputError(f"The name of {tree.shown(file)!r} cannot be an ID. Rename the file.")
    return stems


def by_listed_ids(tree: Tree, images: Files, ids: Collection[str]) -> tuple[Files, Files]:
    """The images of the IDs, and the rest by their paths. An ID is a stem, or the end of a path."""
    paths = _distinct(tree, images)
    wanted = {_as_path(tree, key): key for key in ids}
    found: dict[str, str] = {}
    rest = {}
    for path, name in paths.items():
        keys = [wanted[end] for end in _ends(path) if end in wanted and (end == path or end not in paths)]
        for key in keys:
            if found.setdefault(key, name) != name:
                raise _clash(tree, images, key, found[key], name, " Give the table their paths as IDs.")
        if not keys:
            rest[path] = images[name]
    return {key: images[name] for key, name in found.items()}, rest


def _distinct(tree: Tree, images: Files) -> dict[str, str]:
    """Each image's name by its path without the ending. An export wins over the DICOM file beside it."""
    paths: dict[str, str] = {}
    for name in images:
        earlier = paths.setdefault(path := image_id(name), name)
        if earlier != name:
            if _is_export(earlier) == _is_export(name):
                raise _clash(tree, images, last(path), earlier, name)
            paths[path] = max(earlier, name, key=_is_export)
    return paths


def _is_export(name: str) -> bool:
    return name.lower().endswith(IMAGE_ENDINGS) and not name.lower().endswith(SCAN_ENDINGS)


def _as_path(tree: Tree, key: str) -> str:
    if "/" not in key and "\\" not in key:
        return key
    return posixpath.normpath(key.replace("\\", "/")).removeprefix(f"{tree.root}/")


def _ends(path: str) -> Iterator[str]:
    while path:
        yield path.strip()
        path = path.partition("/")[2]


def _clash(tree: Tree, images: Files, key: str, one: str, other: str, advice: str = "") -> InputError:
    return InputError(
        f"Two images have the ID {key}: {tree.shown(images[one])} and {tree.shown(images[other])}.{advice}"
    )
