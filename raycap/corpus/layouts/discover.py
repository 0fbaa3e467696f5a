"""Opens a corpus, or a folder of new images."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from raycap.corpus.columnar.arrays import release_unused, texts
from raycap.corpus.columnar.column import Column, Lists, Names
from raycap.corpus.corpus import Corpus, Split
from raycap.corpus.extra.tables import Tables
from raycap.corpus.image_tables.adopting import adopt_tables, is_one_table
from raycap.corpus.image_tables.parsed import Parsed
from raycap.corpus.image_tables.shards import is_shard
from raycap.corpus.layouts.assembly import Assembly, RivalIds, in_natural_order
from raycap.corpus.layouts.file_roles import ALIASES, usual_name
from raycap.corpus.layouts.finding_splits import find_splits
from raycap.corpus.layouts.hub import joined, parquet_tables
from raycap.corpus.layouts.image_ids import Images, rows_of
from raycap.corpus.layouts.labels.table_search import key_column
from raycap.corpus.layouts.labels.table_set import Labels
from raycap.corpus.layouts.labels.unread import unread
from raycap.corpus.layouts.listing import PACKED_TARS, Tree, last
from raycap.corpus.layouts.status import Say, told
from raycap.corpus.layouts.studies.derived import derived_objects
from raycap.corpus.layouts.studies.unlabelled import count_of_studies, group_unlabelled, new_studies
from raycap.corpus.patients.dividing import divide
from raycap.corpus.patients.sources import Finder, own_patients
from raycap.corpus.splits import Holdout
from raycap.corpus.tables.columns import USUAL, Columns, study_column
from raycap.corpus.tables.concept_cells import CUI, spell_alike
from raycap.corpus.tables.labels import IMAGE_ENDINGS
from raycap.corpus.tables.rows import RowFault
from raycap.errors import InputError, sample
from raycap.files import Place

NEW = "new"


class Studies(NamedTuple):
    """How the corpus of a run had its studies, so that new images are grouped alike."""

    columns: Columns
    depth: int
    """Its `study_depth`."""


def open_corpus(
    place: Place,
    columns: Columns = USUAL,
    holdout: Holdout | None = None,
    bear_repeats: bool = False,
    say: Say | None = None,
    by_patient: bool = True,
) -> Corpus:
    """With `bear_repeats`, a table's repeated IDs are left in its origin, for `check` to list them all.

    `say` is told what goes on, if it takes a while. Without `by_patient`, only the `group` column keeps
    images together, which gives the splits of a run whose record does not say `by_patient`.
    """
    with told(say, f"Opening {place}") as status:
        tree = Tree(place, status)
        corpus, assembly = _files_or_tables(tree, columns, bear_repeats)
        corpus.storage = tree.storage
        divide(corpus, assembly, holdout or Holdout(), by_patient)
        corpus.tables = [Tables(tree, assembly.columns, assembly.met)]
    del tree, assembly
    release_unused()
    return corpus


def open_images(
    place: Place,
    ids: Collection[str] = (),
    say: Say | None = None,
    studies: Studies | None = None,
    patients: Columns | None = None,
) -> Corpus:
    """A folder, zip or table of images, as a corpus with the one split `new` and no labels.

    With `ids`, files are found as a table's IDs find them. With `patients`, the columns of a corpus, the
    images' patients are found as that corpus's were.
    """
    with told(say, f"Opening {place}") as status:
        tree = Tree(place, status)
        assembly = Assembly(tree, studies.columns.widened() if studies else USUAL)
        if not tree.sort()[0]:
            adopt_tables(tree, assembly.columns, labelled=False)
        split = _new_split(assembly, ids, studies)
        assembly.notes += derived_objects(tree, [split])
        if patients and split.ids:
            finder = Finder(Assembly(tree, patients, met=tree.sort()[1]), opens_cells=True, looks_above=True)
            split.patients = own_patients(split, finder.sources(NEW, split))
    if not split.ids:
        raise InputError(f"{place} holds no images ({', '.join(IMAGE_ENDINGS)}, or DICOM with no ending).")
    for origin in split.origins:
        origin.require_distinct()
    corpus = Corpus(tree.address, tree.fs, {NEW: split}, {}, assembly.notes, tree.without_pixels)
    corpus.study_depth = assembly.study_depth
    corpus.storage = tree.storage
    corpus.tables = [Tables(tree, studies.columns if studies else patients or USUAL, tree.sort()[1])]
    del tree, assembly
    release_unused()
    return corpus


def _files_or_tables(tree: Tree, columns: Columns, bear_repeats: bool) -> tuple[Corpus, Assembly]:
    """Tables that bring their own images count where there are no image files."""

    def read() -> tuple[Corpus, Assembly]:
        while len(tree.names) == 1 and usual_name(tree.names[0]).removesuffix("_images") not in ALIASES:
            if tree.sources or not tree.enter(tree.names[0]):
                break
        has_studies = any(isinstance(each, Parsed) and each.has_studies for each in tree.sources.values())
        return _best_reading(tree, columns.widened() if has_studies else columns, bear_repeats)

    if is_one_table(tree):
        adopt_tables(tree, columns)
        return read()
    try:
        corpus, assembly = read()
    except InputError:
        if tree.has_met_images or not adopt_tables(tree, columns):
            raise
        return read()
    if any(split.files for split in corpus.splits.values()) or tree.has_met_images:
        if shards := [name for name in assembly.met if is_shard(name)]:
            corpus.notes.append(f"Images lie beside these tar files, which are not read: {sample(shards)}")
        return corpus, assembly
    return read() if adopt_tables(tree, columns) else (corpus, assembly)


def _best_reading(tree: Tree, columns: Columns, bear_repeats: bool) -> tuple[Corpus, Assembly]:
    """By the usual names. If those find no labelled image, by wider ones, then with IDs as studies.

    Last, the key is any column whose cells name the images or their studies.
    """
    asks_for_more = columns.study or columns.sections or columns.uncertain
    outcomes: list[Corpus | InputError] = []
    assemblies: list[Assembly] = []
    found: list[str] = []

    def readings() -> Iterator[Columns]:
        yield from () if asks_for_more else (columns,)
        yield columns.widened()
        if not columns.study and isinstance(wide := outcomes[-1], Corpus) and _is_labelled(wide):
            yield columns.widened(id=None, study=columns.name_of("id"))
            # A sheet may have its own key for a study, and beside it the one that the files have.
            headers = (origin.header for split in wide.splits.values() for origin in split.origins)
            for name in dict.fromkeys(name for header in headers for name in header if study_column([name])):
                yield columns.widened(study=name)
        is_open = not columns.id and not any(isinstance(each, RivalIds) for each in outcomes)
        key = key_column(assemblies[not asks_for_more]) if is_open else {}
        if key and not (columns.study and "study" in key):
            found.extend(key.values())
            yield columns.widened(**key)

    for reading in readings():
        assemblies.append(Assembly(tree, reading))
        try:
            outcomes.append(corpus := _read(assemblies[-1], bear_repeats))
        except InputError as error:
            outcomes.append(error)
            continue
        if any(split.files and (split.concepts or split.captions) for split in corpus.splits.values()):
            corpus.notes += [
                f"The column {name} names the {'images' if name == reading.id else 'studies'}."
                for name in found
            ]
            return corpus, assemblies[-1]
    usual, wide = outcomes[0], outcomes[not asks_for_more]
    if found and isinstance(outcomes[-1], InputError):
        wide = outcomes[-1]
    if isinstance(usual, InputError):
        if isinstance(wide, Corpus) and _is_labelled(wide):
            return wide, assemblies[not asks_for_more]
        if isinstance(wide, InputError):
            raise wide
        empty = [
            origin.file for split in wide.splits.values() for origin in split.origins if not origin.lines
        ]
        raise InputError(f"{empty[0]} has no rows below its header.") if empty else usual
    if isinstance(wide, RowFault) and not _is_labelled(usual):
        raise wide
    if isinstance(wide, InputError):
        usual.notes = list(dict.fromkeys([*usual.notes, f"Passed over: {wide}"]))
    elif not _is_labelled(usual) and not _is_labelled(wide):
        usual.notes = wide.notes
    elif not _is_labelled(usual):
        files = sample({origin.file: 0 for split in wide.splits.values() for origin in split.origins})
        usual.notes.append(
            f"Passed over: no ID in {files} names an image or a folder of images, or is the "
            "AccessionNumber or StudyInstanceUID of a DICOM file."
        )
    return usual, assemblies[0]


def _is_labelled(corpus: Corpus) -> bool:
    return any(split.concepts or split.captions for split in corpus.splits.values())


def _read(assembly: Assembly, bear_repeats: bool) -> Corpus:
    tree, columns = assembly.tree, assembly.columns
    if not (splits := find_splits(assembly)):
        tars = any(name.lower().endswith(PACKED_TARS) for name in assembly.met)
        raise InputError(
            f"{tree.address} is not a corpus. Expected images, or folders or zips of them named train, valid "
            "and test, beside tables such as train_captions.csv and train_concepts.csv; tar shards; or "
            f"tables with the images, or their whole paths, in a column '{columns.name_of('image')}'. "
            f"It holds: {sample(tree.names) or 'nothing'}."
            + " Run gunzip on compressed tar files, which are not read."
            * tars
        )
    origins = [origin for split in splits.values() for origin in split.origins]
    labelled = [origin for origin in origins if "concepts" in origin.roles]
    labels = list(dict.fromkeys(name for origin in labelled for name in origin.labels))
    if not assembly.labels and not columns.all_known and any(origin.lacks(labels) for origin in labelled):
        assembly.labels = labels
        return _read(assembly, bear_repeats)
    columns.require((name for origin in origins for name in origin.header), tree.address)
    for origin in () if bear_repeats else origins:
        origin.require_distinct()
    if assembly.study_depth is not None:
        for split in (split for split in splits.values() if split.views is None):
            group_unlabelled(assembly, split)
        assembly.notes.append(count_of_studies(splits.values()))
    assembly.notes += derived_objects(tree, splits.values())
    notes = list(dict.fromkeys([*assembly.notes, *unread(assembly, splits)]))
    names = _own_names(splits.values()) | assembly.names
    return Corpus(tree.address, tree.fs, splits, names, notes, tree.without_pixels, assembly.study_depth)


def _own_names(splits: Collection[Split]) -> dict[str, str]:
    """A label that is no CUI is its own name, in one spelling for all splits."""
    vocabularies = [
        column.cells.items
        for split in splits
        for column in (split.concepts, split.manual)
        if isinstance(column, Column)
        and isinstance(column.cells, Lists)
        and isinstance(column.cells.items, Names)
    ]
    spell_alike(vocabularies)
    return {name: name for names in vocabularies for name in names if not CUI.fullmatch(name)}


def _new_split(assembly: Assembly, ids: Collection[str], studies: Studies | None) -> Split:
    tree = assembly.tree
    files, others = tree.sort()
    if not files:
        parts = list(parquet_tables(assembly, others, labelled=False).values())
        if studies and parts and (named := parts[0][0].read.get("study")):
            assembly.columns = assembly.columns.widened(study=named[0])
        return joined(assembly, parts)[0]
    images = Images.of(tree, files)
    if ids:
        keys = in_natural_order(texts(ids))
        split = Split(keys, images.files.picked(rows_of(tree, images, keys.array, []), keys))
    elif studies:
        split = new_studies(assembly, images, others, studies.depth)
    else:
        split = assembly.matched(Labels(), images).split
    split.unlisted = [last(name) for name, file in others.items() if tree.shown(file) not in assembly.used]
    split.unlisted_files = [
        tree.shown(file) for file in others.values() if tree.shown(file) not in assembly.used
    ]
    return split
