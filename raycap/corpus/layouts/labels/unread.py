"""Notes on whatever looks like labels and was not read."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from raycap.corpus.corpus import Split
from raycap.corpus.layouts.assembly import UNDIVIDED, Assembly
from raycap.corpus.layouts.file_roles import NAMED_FOR_LABELS, SPLITS, label_stem, split_named_in
from raycap.corpus.layouts.listing import last
from raycap.corpus.tables.columns import study_column
from raycap.corpus.tables.labels import TASKS
from raycap.errors import sample

_MAY_HOLD_LABELS = re.compile(
    r"\.(?:csv|tsv|xls[xmb]?|ods|json|jsonl|ndjson|xml|txt|parquet|docx?|pdf)(?:\.gz)?$"
)
_PAPERWORK = re.compile(r"readme|licen[cs]e|sha256|md5|citation|changelog|dataset_info|submission")
_LOOKS = {"concepts": "labels", "captions": "reports", "split": "splits"}
_MOST_CLASSES = 50
_IMAGES_A_CLASS = 4


def unread(assembly: Assembly, splits: Mapping[str, Split]) -> Iterator[str]:
    tasks = {task for task in TASKS for split in splits.values() if split.labels(task)}
    yield from _unread_columns(assembly, splits, tasks)
    told = " ".join(assembly.notes)
    names = [
        name for name in _unused(assembly) if not _PAPERWORK.search(last(name).lower()) and name not in told
    ]
    if UNDIVIDED in splits and (lists := [name for name in names if split_named_in(last(name))]):
        names = [name for name in names if name not in lists]
        yield (
            f"These files may list splits, and are not read: {sample(lists)}. To use their splits, give the "
            "table a column `split`."
        )
    is_one_for_each = len(names) > max(
        len(SPLITS), (sum(len(split.ids) for split in splits.values()) - 1) // 2
    )
    if tasks and not is_one_for_each:
        lacks_one = len(tasks) < len(TASKS)
        names = [
            name
            for name in names
            if NAMED_FOR_LABELS.search(name.lower()) or (lacks_one and label_stem(name))
        ]
    if names:
        yield (
            f"These files may hold labels, and are not read: {sample(names)}. If they do, save them as CSV "
            "tables, such as train_captions.csv with the columns ID and Caption."
        )
    origins = (origin for split in splits.values() if split.views is None for origin in split.origins)
    for name in dict.fromkeys(filter(None, (study_column(origin.header) for origin in origins))):
        if name.lower() not in (
            each.lower() for each in (assembly.columns.id, assembly.columns.group) if each
        ):
            yield (
                f"Each image is a row of its own. To take a study's images together, set "
                f"`columns.study` to {name}."
            )
    if not tasks and (classes := _classes(assembly, splits)):
        yield f"If the folders {sample(classes)} are named for labels, set `columns.concepts` to folder."


def _unused(assembly: Assembly) -> Iterator[str]:
    """Also what lies at the top, where a folder was not even listed."""
    tree = assembly.tree
    for name, file in assembly.met.items():
        if _MAY_HOLD_LABELS.search(name.lower()) and tree.shown(file) not in assembly.used:
            yield name
    for name in (name for name in tree.names if not tree.has_listed(name) and name not in assembly.met):
        if _MAY_HOLD_LABELS.search(name.lower()) or (
            "." not in name and NAMED_FOR_LABELS.search(name.lower())
        ):
            yield name


def _unread_columns(assembly: Assembly, splits: Mapping[str, Split], tasks: Collection[str]) -> Iterator[str]:
    """All those of a table that gave labels. Of another, those that may hold what the corpus lacks."""
    origins = (origin for split in splits.values() for origin in split.origins)
    with_labels = {origin.file for origin in origins if set(origin.roles) & set(TASKS)}
    files = defaultdict(list)
    for file, looks in assembly.unread.items():
        for look in dict.fromkeys(looks.values()):
            if file in with_labels or (look in TASKS and look not in tasks):
                files[look, tuple(name for name in looks if looks[name] == look)].append(file)
    for (look, names), own in files.items():
        start, listed = f"{sample(own, 3)} {'has' if len(own) == 1 else 'have'}", sample(names, 20)
        if look is None:
            yield f"{start} other columns, which only prompts and subgroups can use: {listed}."
        else:
            setting = "sections" if look == "captions" and len(names) > 1 else look
            yield (
                f"{start} columns that look like {_LOOKS[look]}, and are not read: {listed}. "
                f"To read them, set `columns.{setting}`."
            )


def _classes(assembly: Assembly, splits: Mapping[str, Split]) -> list[str]:
    """The images' folders, if they are few and hold many images each."""
    names, count = set(), 0
    for split in splits.values():
        own = set()
        for file in split.files.values():
            own.add(assembly.tree.shown(file).split("/")[-2])
            if len(own) > _MOST_CLASSES:
                return []
        names |= own if len(own) > 1 else set()
        count += len(split.files)
    return sorted(names) if _IMAGES_A_CLASS * len(names) <= count else []
