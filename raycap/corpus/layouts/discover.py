"""Finds the splits, tables and images of a corpus, in whichever layout it has."""

from collections.abc import Collection, Sequence

from raycap.corpus.corpus import Corpus, ImageFile, Split
from raycap.corpus.layouts.assembly import Assembly, Labels, drop_blank_labels, given_split, parted, split_of
from raycap.corpus.layouts.file_roles import ALIASES, NAME_TABLES, SPLITS, aliases_of, table_stem, usual_name
from raycap.corpus.layouts.hub import joined, parquet_splits, parquet_tables
from raycap.corpus.layouts.image_ids import by_listed_ids, by_own_names
from raycap.corpus.layouts.listing import Files, Tree, last, without_runs
from raycap.corpus.layouts.listing import list_files as list_files
from raycap.corpus.layouts.listing import stamped as stamped
from raycap.corpus.splits import Holdout
from raycap.corpus.tables.columns import USUAL, Columns, Role
from raycap.corpus.tables.labels import IMAGE_ENDINGS, TASKS, Table, image_id
from raycap.corpus.tables.parquet import is_parquet
from raycap.corpus.tables.rows import NoHeader
from raycap.errors import InputError, sample
from raycap.files import Place

NEW = "new"
_IMAGE_FOLDERS = ("{}", "{}_images", "{}.zip", "{}_images.zip")
_TASK_TABLES = {f"{split}_{task}" for split in SPLITS for task in TASKS}
_SPREADSHEETS = (".xlsx", ".xls", ".ods", ".json", ".jsonl")


def open_corpus(
    place: Place, columns: Columns = USUAL, holdout: Holdout | None = None, bear_repeats: bool = False
) -> Corpus:
    """With `bear_repeats`, a table's repeated IDs are left in its origin, for `check` to list them all."""
    tree = Tree(place)
    while len(tree.names) == 1 and usual_name(tree.names[0]).removesuffix("_images") not in ALIASES:
        if not tree.enter(tree.names[0]):
            break
    assembly = Assembly(tree, columns, holdout or Holdout())
    splits = _own_splits(assembly) or _undivided(assembly)
    if not splits:
        raise InputError(
            f"{tree.address} is not a corpus. Expected images, or folders or zips of them named train, valid "
            "and test, beside tables such as train_captions.csv and train_concepts.csv; or Parquet files "
            f"with the images in a column '{columns.name_of('image')}'. "
            f"It holds: {sample(tree.names) or 'nothing'}."
        )
    origins = [origin for split in splits.values() for origin in split.origins]
    columns.require((name for origin in origins for name in origin.header), tree.address)
    for origin in () if bear_repeats else origins:
        origin.require_distinct()
    return Corpus(tree.address, tree.fs, splits, assembly.names, assembly.notes, tree.without_pixels)


def open_images(place: Place, ids: Collection[str] = ()) -> Corpus:
    """A folder, zip or Parquet file of images, as a corpus with the one split `new` and no labels.

    With `ids`, files are found as a table's IDs find them.
    """
    tree = Tree(place)
    assembly = Assembly(tree, USUAL, Holdout())
    images, others = tree.sort(tree.below())
    if images:
        files = by_listed_ids(tree, images, ids)[0] if ids else by_own_names(tree, images)
        split = split_of(Labels(), list(ids or files), files)
        split.unlisted = list(map(last, others))
    else:
        split, _ = joined(list(parquet_tables(assembly, others, labelled=False).values()))
    if not split.ids:
        raise InputError(f"{place} holds no images ({', '.join(IMAGE_ENDINGS)}, or DICOM with no ending).")
    for origin in split.origins:
        origin.require_distinct()
    return Corpus(tree.address, tree.fs, {NEW: split}, without_pixels=tree.without_pixels)


def _own_splits(assembly: Assembly) -> dict[str, Split]:
    """The splits that the names at the corpus's top tell of."""
    tree = assembly.tree
    top = {name: file for name in filter(table_stem, tree.names) if (file := tree.at_top(name))}
    assembly.read_names(top)
    splits, folders, in_common = {}, {}, {}
    by_task = any(table_stem(name) in _TASK_TABLES for name in top)
    for name in SPLITS:
        aliases = aliases_of(name)
        images, inner = _images_in(tree, [form.format(each) for each in aliases for form in _IMAGE_FOLDERS])
        assembly.read_names(inner)
        labels = _split_labels(assembly, aliases, top, inner, by_task)
        if labels.ids and not images:
            in_common[name] = labels
        elif images:
            splits[name], folders[name] = assembly.split(labels, images, depth=1), images
    common = _images_in(tree, ["images", "images.zip"])[0] if in_common else {}
    splits |= {name: assembly.split(labels, common) for name, labels in in_common.items()}
    _keep_unlisted_by_all([splits[name] for name in in_common])
    if "train" in splits and not any(split.origins for split in splits.values()):
        try:
            splits = _sharing_tables(assembly, top, folders, splits)
        except NoHeader as error:
            assembly.notes.append(f"Passed over: {error}")
    if "test" in splits and not by_task:
        drop_blank_labels(splits["test"])
    unread = [name for name in top if table_stem(name) not in NAME_TABLES]
    if splits and unread and not any(split.origins for split in splits.values()):
        assembly.notes.append(
            f"Only the images in {', '.join(splits)} are used, and {sample(unread)} is not. "
            "Put the labelled images in a folder named train."
        )
    return {name: splits[name] for name in SPLITS if name in splits}


def _images_in(tree: Tree, folders: Sequence[str]) -> tuple[Files, Files]:
    """The images of the first of these folders or zips that has any, and the other files met on the way."""
    entries, met = {usual_name(name): name for name in tree.names}, Files()
    for folder in folders:
        if folder in entries:
            images, others = tree.sort(tree.below(entries[folder]))
            met |= others
            if images:
                return images, met
    return {}, met


def _split_labels(
    assembly: Assembly, aliases: Sequence[str], top: Files, inner: Files, by_task: bool
) -> Labels:
    """From the tables named for the split at the top, or else from those among its images.

    Where a corpus has its tables `by_task`, a test.csv is more likely someone's predictions than gold.
    """
    labels = Labels()
    # A corpus that has its splits is grouped only on request, so a column alone changes no `resplit`.
    extras: tuple[Role, ...] = ("group",) if assembly.columns.group else ()
    for kind in ("concepts", "captions", "concepts_manual"):
        stems = [f"{alias}_{kind}" for alias in aliases]
        if file := assembly.find(top, *stems) or assembly.find(inner, *stems, kind):
            table = assembly.read(file, ("captions" if kind == "captions" else "concepts",), extras)
            (labels.add_manual if kind == "concepts_manual" else labels.add)(table)
    if not labels.ids and (
        file := assembly.find(top, *aliases) or assembly.find(inner, "metadata", "labels")
    ):
        try:
            if by_task:
                raise NoHeader(
                    f"{assembly.tree.shown(file)} is not named for a task, as the other tables are."
                )
            labels.add(assembly.read(file, TASKS, extras))
        except NoHeader as error:
            assembly.notes.append(f"Passed over: {error}")
    if extras and labels.ids and "group" not in labels.values:
        _add_licences(assembly, labels, top)
    return labels


def _add_licences(assembly: Assembly, labels: Labels, top: Files) -> None:
    """ROCOv2 names each image's article in its table of licences."""
    if file := assembly.find(top, "license_information"):
        table = assembly.read(file, ("group",))
        table.origin.roles = ["id"]
        groups = table.values["group"]
        labels.origins.append(table.origin)
        labels.values["group"] = {key: groups[key] for key in labels.ids if key in groups}


def _keep_unlisted_by_all(splits: list[Split]) -> None:
    """Of splits that share a folder, the first reports the images that none lists."""
    if splits:
        first, spare = splits[0], set.intersection(*(set(split.unlisted_files) for split in splits))
        kept = [pair for pair in zip(first.unlisted, first.unlisted_files, strict=True) if pair[1] in spare]
        for split in splits:
            split.unlisted, split.unlisted_files = [], []
        first.unlisted, first.unlisted_files = [key for key, _ in kept], [file for _, file in kept]


def _sharing_tables(
    assembly: Assembly, top: Files, folders: dict[str, Files], unlabelled: dict[str, Split]
) -> dict[str, Split]:
    """A folder for each split, and tables for them all. A folder that has no rows stays unlabelled.

    A table's split column goes before the folders.
    """
    labels = _loose_labels(assembly, top)
    if not labels.ids:
        return unlabelled
    labelled = assembly.split(
        labels, {path: file for files in folders.values() for path, file in files.items()}
    )
    home = {file: name for name, files in folders.items() for file in files.values()}
    given = labels.values.get("split", {})

    def split_for(key: str) -> str:
        if given.get(key):
            return given_split(given, key, labels)
        return home[labelled.files[key]] if key in labelled.files else "train"

    splits = parted(labelled, split_for)
    used = {assembly.tree.shown(file) for file, name in home.items() if name not in splits}
    first = next(iter(splits.values()))
    first.unlisted_files = [file for file in first.unlisted_files if file not in used]
    first.unlisted = [image_id(last(file)) for file in first.unlisted_files]
    return unlabelled | splits


def _undivided(assembly: Assembly) -> dict[str, Split]:
    """Parquet files, or a plain folder."""
    files = without_runs(assembly.tree.below())
    if tables := parquet_tables(assembly, files):
        assembly.read_names(files)
        return parquet_splits(assembly, tables)
    images, others = assembly.tree.sort(files)
    assembly.read_names(others)
    # Parquet whose images have another column name is no corpus either, and its refusal says why.
    labels = _loose_labels(
        assembly, others if images else {name: others[name] for name in filter(is_parquet, others)}
    )
    if not images:
        return {}
    if not labels.ids and (unread := [name for name in others if name.lower().endswith(_SPREADSHEETS)]):
        assembly.notes.append(f"The images have no labels. Save them as CSV if they are in {sample(unread)}.")
    whole = assembly.split(labels, images)
    if labels.ids and "split" not in labels.values and (home := _folders_named(assembly.tree, images)):
        splits = parted(whole, lambda key: home[whole.files[key]] if key in whole.files else "train")
        if "test" in splits:
            drop_blank_labels(splits["test"])
        return splits
    return assembly.divided(whole, labels)


def _folders_named(tree: Tree, images: Files) -> dict[ImageFile, str]:
    """Each image's split, where deeper folders such as images/train and images/test tell of several."""
    home = {
        file: ALIASES[folder]
        for path, file in images.items()
        for folder in path.lower().split("/")[:-1]
        if folder in ALIASES
    }
    if len(set(home.values())) < 2:
        return {}
    if outside := [tree.shown(file) for file in images.values() if file not in home]:
        raise InputError(
            f"{tree.address} has folders named for splits, and images outside them: {sample(outside)}. "
            "Move those, or give the table a `split` column."
        )
    return home


def _loose_labels(assembly: Assembly, files: Files) -> Labels:
    """From tables of any name. Each kind of value comes from one, and its name settles a tie."""
    labels, refusals = Labels(), []
    tables: dict[str, Table] = {}
    roles: tuple[Role, ...] = (*TASKS, "group", "split")
    for name, file in files.items():
        if (stem := table_stem(name)) in NAME_TABLES or not (stem or is_parquet(name)):
            continue
        try:
            if stem and stem.endswith("concepts_manual"):
                labels.add_manual(assembly.read(file, ("concepts",)))
            else:
                tables[name] = assembly.read(file, roles)
        except NoHeader as error:
            refusals.append(error)
    for task in TASKS:
        holders = [name for name, table in tables.items() if task in table.values]
        chosen = [name for name in holders if table_stem(name) == task] or holders
        if len(chosen) > 1:
            raise InputError(
                f"{assembly.tree.address} has {task} in both {chosen[0]} and {chosen[1]}. Keep one, "
                "or name the folder that holds just one corpus."
            )
        for name in set(holders) - set(chosen):
            del tables[name].values[task]
            tables[name].origin.roles.remove(task)
    for table in tables.values():
        labels.add(table)
    if not labels.ids and refusals:
        raise refusals[0]
    if not labels.ids and tables:
        assembly.notes.append(
            f"{sample(tables)} holds no captions or CUIs. If its columns have other names, give them with "
            "`columns` in the job, or with --column."
        )
    assembly.notes += [f"Passed over: {error}" for error in refusals]
    return labels
