"""Labels that are in no table: a .txt file beside each image or study, or the name of an image's folder.

The .txt files count only if at least half of the images have one. `report.txt` in a study's folder counts
too, as does one that is named for the AccessionNumber or StudyInstanceUID of DICOM files. So does an XML file
for each study, in Open-i's form.
"""

import csv
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import StringIO
from itertools import chain, islice

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.layouts.assembly import Assembly
from raycap.corpus.layouts.image_ids import Images, own_names, rows_of
from raycap.corpus.layouts.labels.table_set import Labels
from raycap.corpus.layouts.listing import Files, last
from raycap.corpus.layouts.studies.flat_exports import by_headers
from raycap.corpus.tables import open_i
from raycap.corpus.tables.labels import TASKS, Task, image_id
from raycap.corpus.tables.rows import MAX_FIELD, Held, open_text
from raycap.errors import InputError
from raycap.files import reading
from raycap.storage_retries import patiently

FOLDER = "folder"
_REQUESTS = 16
_MOST_XML_FOLDERS = 20
_FIRST_IMAGES = 1000
# As YOLO keeps its boxes.
_ONLY_NUMBERS = re.compile(r"[-+.\deE\s]*")


def add_labels_beside(
    assembly: Assembly, labels: Labels, images: Images, others: Files, depth: int = 0
) -> None:
    """For whichever task the tables do not give."""
    if not assembly.columns.is_wide:
        return
    concepts = assembly.columns.concepts
    if isinstance(concepts, str) and concepts.lower() == FOLDER and not labels.has("concepts"):
        paths = Texts(images.paths)
        rows = [
            (key, last(posixpath.dirname(paths[row]))) for key, row in _ids(assembly, labels, images, depth)
        ]
        _add(assembly, labels, ["concepts"], "*/", ["ID", FOLDER], rows)
    if not labels.has("captions") and (records := _open_i_rows(assembly, others)):
        _add(
            assembly,
            labels,
            [task for task in TASKS if not labels.has(task)],
            "*.xml",
            open_i.HEADER,
            records,
        )
    if not labels.has("captions") and (reports := _reports(assembly, images, others)):
        owners = _owners(images, reports)
        names = {name: last(name) for name in set(owners.values())}
        is_distinct = len(set(names.values())) == len(names)
        is_by_folder = not names.keys() <= set(Texts(images.paths))
        header = ["ID", "Caption", (assembly.columns.study or "study") if is_by_folder else ""]
        table = [
            (key, reports[owner], names[owner] if is_distinct else owner)
            for key, row in _ids(assembly, labels, images, depth)
            if (owner := owners.get(row))
        ]
        _add(
            assembly,
            labels,
            ["captions"],
            "*.txt",
            header[: 2 + is_by_folder],
            [row[: 2 + is_by_folder] for row in table],
        )
    if not labels.has("captions") and (reports := _reports_by_headers(assembly, images, others)):
        _add(assembly, labels, ["captions"], "*.txt", ["study", "Caption"], reports.items())


def _ids(assembly: Assembly, labels: Labels, images: Images, depth: int) -> Iterable[tuple[str, int]]:
    """Each image's ID and row. The tables' IDs hold, where there are tables."""
    if listed := Texts(dict.fromkeys(key for column in labels.values.values() for key in column)):
        rows = rows_of(assembly.tree, images, listed.array, []).tolist()
        return ((key, row) for key, row in zip(listed, rows, strict=True) if row >= 0)
    return sorted(zip(Texts(own_names(assembly.tree, images, depth)), range(len(images.paths)), strict=True))


def _owners(images: Images, texts: Iterable[str]) -> dict[int, str]:
    """For each image that has one, the name of its own text, or else that of the nearest folder above it."""
    names, owners = set(texts), {}
    for row, path in enumerate(Texts(images.paths)):
        while path and path not in names:
            path = path.rpartition("/")[0]
        if path:
            owners[row] = path
    return owners


def _reports(assembly: Assembly, images: Images, others: Files) -> dict[str, str]:
    """By the path of their image or folder. A few stray text files are no captions."""
    files = {
        image_id(name[: -len(".txt")]).removesuffix("/report"): file
        for name, file in others.items()
        if name.lower().endswith(".txt")
    }
    owners = _owners(images, files) if files else {}
    # One text for a whole folder of images is more likely a list of them.
    if 2 * len(owners) < len(images.paths) or (
        len(names := sorted(set(owners.values()))) < min(2, len(owners))
    ):
        return {}
    texts = _texts(assembly, [files[name] for name in names])
    if all(map(_ONLY_NUMBERS.fullmatch, texts)):
        return {}
    assembly.used |= {assembly.tree.shown(files[name]) for name in names}
    return dict(zip(names, texts, strict=True))


def _reports_by_headers(assembly: Assembly, images: Images, others: Files) -> dict[str, str]:
    """By their studies. The first images tell whether the texts are named for any."""
    files = {
        last(name)[: -len(".txt")]: file for name, file in others.items() if name.lower().endswith(".txt")
    }
    tree, rows = assembly.tree, range(len(images.paths))
    if len(files) < 2 or not by_headers(tree, images, files, rows[:_FIRST_IMAGES]):
        return {}
    if 2 * sum(map(len, (studies := by_headers(tree, images, files, rows)).values())) < len(rows):
        return {}
    assembly.used |= {tree.shown(files[name]) for name in studies}
    return dict(zip(studies, _texts(assembly, [files[name] for name in studies]), strict=True))


def _open_i_rows(assembly: Assembly, others: Files) -> list[list[str]]:
    """The first XML file of a folder tells whether the rest are reports."""
    folders = defaultdict(list)
    for name in (name for name in others if name.lower().endswith(".xml")):
        folders[posixpath.dirname(name)].append(others[name])
    files = []
    for own in islice(folders.values(), _MOST_XML_FOLDERS):
        with suppress(InputError):
            files += own if open_i.is_report(_text(assembly, own[0])) else []
    names = list(map(assembly.tree.shown, files))
    assembly.used.update(names)
    return list(chain.from_iterable(map(open_i.rows_in, _texts(assembly, files), names)))


def _texts(assembly: Assembly, files: Sequence[ImageFile]) -> list[str]:
    assembly.tree.status.doing = f"Reading {len(files):,} text files"
    with ThreadPoolExecutor(_REQUESTS) as pool:
        return list(pool.map(lambda file: _text(assembly, file), files))


def _text(assembly: Assembly, file: ImageFile) -> str:
    source = assembly.tree.source(file)

    def read() -> str:
        with reading(str(source)), open_text(source) as opened:
            return opened.read(MAX_FIELD + 1)

    if len(text := patiently(f"read {source}", read)) > MAX_FIELD:
        raise InputError(f"{source} has more than {MAX_FIELD:,} characters, which is a caption's limit.")
    return text.replace("\r\n", "\n").strip()


def _add(
    assembly: Assembly,
    labels: Labels,
    tasks: Sequence[Task],
    name: str,
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
) -> None:
    """As a table, so that sections are cut and names are checked as in any other."""
    text = StringIO()
    csv.writer(text).writerows([header, *rows])
    source = Held(f"{assembly.tree.address}/{name}", text.getvalue().encode())
    labels.add(assembly.read_source(source, tasks))
