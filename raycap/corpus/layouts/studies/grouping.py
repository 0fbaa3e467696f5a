"""Makes the study the unit: one row of labels for all of its images."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from raycap.corpus.columnar.column import Column
from raycap.corpus.columnar.natural_order import natural_order
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.columnar.unknown import together
from raycap.corpus.layouts.image_ids import Images, rows_of
from raycap.corpus.layouts.labels.table_set import Labels
from raycap.corpus.layouts.listing import Tree, last
from raycap.corpus.layouts.studies.flat_exports import BY_HEADERS, Members, by_headers
from raycap.corpus.patients.identifiers import key_of, spelled
from raycap.corpus.tables.labels import TASKS, image_id
from raycap.errors import InputError, sample

_NOUNS = {"captions": "reports", "group": "patients", "split": "splits"}


def are_of_studies(labels: Labels) -> bool:
    """Whether a table has a row for each study, or repeats each study's report for its images."""
    if any(task in labels.of_studies for task in TASKS):
        return True
    if not (studies := labels.values.get("study")) or not (captions := labels.values.get("captions")):
        return False
    pairs = [(study, captions.get(key)) for key, study in studies.items()]
    return all(studies.values()) and len(set(pairs)) == len(set(studies.values())) < len(pairs)


def lifted(labels: Labels) -> Labels:
    """With studies as the IDs. A study has its images' concepts together, and they must agree on the rest."""
    study_of = _study_of(labels)
    values = dict(labels.of_studies)
    for role, column in labels.values.items():
        if role == "study" or role in values:
            continue
        gathered: dict[str, list[Any]] = defaultdict(list)
        for key, value in column.items():
            gathered[study_of.get(key, key)].append(value)
        values[role] = Column.of({study: _one(labels, role, study, each) for study, each in gathered.items()})
    return Labels(values, origins=labels.origins)


def hand_down(labels: Labels) -> None:
    """Where the image stays the unit, it has its study's patient and split. A study is never parted."""
    study_of = _study_of(labels)
    if "split" not in labels.values and (splits := labels.of_studies.get("split")):
        labels.values["split"] = Column.of({key: splits.get(study, "") for key, study in study_of.items()})
    if "group" not in labels.values and (groups := labels.of_studies.get("group")):
        labels.values["group"] = Column.of(
            {key: groups.get(study) or study for key, study in study_of.items()}
        )
    labels.values.setdefault("group", labels.values["study"])


def named_in(labels: Labels) -> list[str]:
    """Every study that a table names, with labels or without."""
    keyed = (origin.ids for origin in labels.origins if "study" in origin.roles and "id" not in origin.roles)
    return list(dict.fromkeys(chain(_study_of(labels).values(), *keyed)))


def members(
    tree: Tree, images: Images, labels: Labels, studies: Iterable[str], notes: list[str]
) -> tuple[Members, int]:
    """By the table that names each image's study, in its order, or else by folders' names or DICOM headers.

    The number is the corpus's `study_depth`.
    """
    found: Members = {study: [] for study in studies}
    study_of = _study_of(labels)
    rows = rows_of(tree, images, Texts(study_of).array, notes).tolist()
    for study, row in zip(study_of.values(), rows, strict=True):
        if row >= 0 and study in found:
            found[study].append(row)
    lost = [key for key, row in zip(study_of, rows, strict=True) if row < 0 and found.get(study_of[key])]
    if lost:
        notes.append(f"{len(lost):,} images have no file, and their studies go without them: {sample(lost)}")
    if not (rest := {study for study, rows in found.items() if not rows}):
        return found, _folder_depth(images, found)
    used = set(chain(*found.values()))
    free = [row for row in natural_order(images.paths).tolist() if row not in used]
    in_folders = _by_folder(tree, images, rest, free)
    in_folders, in_headers = _with_headers(tree, images, rest, free, in_folders)
    found |= in_folders | in_headers
    if in_headers:
        notes.append(
            f"{sum(map(len, in_headers.values())):,} images are joined to {len(in_headers):,} studies by the "
            "AccessionNumber or StudyInstanceUID in their DICOM headers."
        )
    return found, BY_HEADERS if len(in_headers) > len(in_folders) else _folder_depth(images, found)


def _with_headers(
    tree: Tree, images: Images, studies: set[str], rows: list[int], in_folders: Members
) -> tuple[Members, Members]:
    """What folders and headers each find. Headers are read only if the folders leave some images over."""
    placed = set(chain(*in_folders.values()))
    if not (of_others := by_headers(tree, images, studies, [row for row in rows if row not in placed])):
        return in_folders, {}
    # An export's files are often numbered, and so their names may match some keys by chance.
    of_all = by_headers(tree, images, studies, rows)
    if len(of_all) < len(in_folders) + bool(_folder_depth(images, in_folders)):
        return in_folders, {study: own for study, own in of_others.items() if study not in in_folders}
    placed = set(chain(*of_all.values()))
    kept = {study: own for study, own in in_folders.items() if study not in of_all and placed.isdisjoint(own)}
    return kept, of_all


def _folder_depth(images: Images, found: Members) -> int:
    """How far below the folder with its study's name an image usually lies. 0 if there is no such folder."""
    paths, depths = Texts(images.paths), Counter[int]()
    for study, rows in islice(((study, rows) for study, rows in found.items() if rows), 1000):
        parts = paths[rows[0]].split("/")[::-1]
        depths[parts.index(last(study)) if last(study) in parts else 0] += 1
    return max(depths, key=depths.__getitem__, default=0)


def folders_as_studies(images: Images, depth: int, own_names: Sequence[str]) -> Members:
    """For images with no table. One that lies in no study's folder is a study of its own."""
    paths, found = Texts(images.paths), defaultdict(list)
    for row in natural_order(images.paths).tolist():
        parts = paths[row].split("/")
        if depth > 0 and len(parts) > 1:
            found["/".join(parts[:-depth]) or parts[0]].append(row)
        else:
            found[own_names[row]].append(row)
    by_name = {last(folder): rows for folder, rows in found.items()}
    return by_name if len(by_name) == len(found) else dict(found)


def _study_of(labels: Labels) -> dict[str, str]:
    """An image whose study is blank is a study of its own."""
    return {key: image_id(study) or key for key, study in labels.values.get("study", {}).items()}


def _one(labels: Labels, role: str, study: str, values: list[Any]) -> Any:
    if role in ("concepts", "manual"):
        return together(values)
    plain = (
        (lambda text: key_of(spelled(text)))
        if role == "group"
        else (lambda text: " ".join(text.lower().split()))
    )
    distinct = {plain(value): value for value in reversed(values) if value.strip()}
    if len(distinct) > 1:
        file = next((origin.file for origin in labels.origins if role in origin.roles), "The tables")
        other, one = (repr(value[:40]) for value in list(distinct.values())[-2:])
        quoted = "" if role == "group" else f": {one} and {other}"
        raise InputError(
            f"{file} gives the images of the study {study} different {_NOUNS[role]}{quoted}. "
            "A study has one, and its key must be unique in the whole corpus."
        )
    return next(iter(distinct.values()), "")


def _by_folder(tree: Tree, images: Images, studies: set[str], rows: Iterable[int]) -> Members:
    """A series may be named 1 as a study is, so the level of folders that names most studies goes first."""
    paths, levels = Texts(images.paths), defaultdict[int, dict[str, dict[str, list[int]]]](dict)
    lengths = {study.count("/") + 1 for study in studies}
    for row in rows:
        parts = paths[row].split("/")
        for end in range(1, len(parts) + 1):
            for name in ("/".join(parts[end - length : end]) for length in lengths if length <= end):
                if name in studies:
                    levels[end].setdefault(name, {}).setdefault("/".join(parts[:end]), []).append(row)
    found: Members = {}
    claimed: set[int] = set()
    for level in sorted(levels, key=lambda level: (-len(levels[level]), level)):
        for study, folders in levels[level].items():
            free = {name: own for name, own in folders.items() if own[0] not in claimed}
            if study in found or not free:
                continue
            if len(free) > 1:
                one, other, *_ = free
                raise InputError(
                    f"{tree.address} has the study {study} twice: {one} and {other}. "
                    "Give the table their paths as keys."
                )
            (found[study],) = free.values()
            claimed.update(found[study])
    return found


def flat(found: Members, studies: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    """The rows of all these studies' images, and where each study's start and end."""
    lists = [found[study] for study in studies]
    return np.array(list(chain(*lists)), np.int32), np.cumsum([0, *map(len, lists)])
