"""Gives a corpus its patients, and divides it by them if it has no splits."""

from collections.abc import Mapping

from raycap.corpus.corpus import Corpus, Split
from raycap.corpus.layouts.assembly import UNDIVIDED, Assembly, aligned, parted
from raycap.corpus.layouts.file_roles import SPLITS
from raycap.corpus.patients.grouping import patients_of
from raycap.corpus.patients.sources import Finder
from raycap.corpus.splits import Holdout


def divide(corpus: Corpus, assembly: Assembly, holdout: Holdout, by_patient: bool) -> None:
    """It changes the corpus in place."""
    splits, finder = corpus.splits, Finder(assembly, opens_cells=UNDIVIDED in corpus.splits)
    found = patients_of(splits, {name: finder.sources(name, split) for name, split in splits.items()})
    for name, split in splits.items():
        split.patients = found.column(name, split, found.digests)
        split.groups = found.column(name, split, found.groups) if by_patient else split.groups
    corpus.notes += found.notes
    if found.places:
        unknown = sum(len(split.ids) - len(split.patients or ()) for split in splits.values())
        rest = f" Images with none, which each count as one more: {unknown:,}." * bool(unknown)
        corpus.notes.append(f"Patients, going by {' or '.join(found.places)}: {len(found.names):,}.{rest}")
    if whole := splits.get(UNDIVIDED):
        names = found.column(UNDIVIDED, whole, found.names) if by_patient else whole.groups
        corpus.splits, corpus.is_made = _held_out(whole, names or {}, holdout), True
        corpus.notes.insert(0, _made(whole, corpus.splits))


def _held_out(whole: Split, names: Mapping[str, str], holdout: Holdout) -> dict[str, Split]:
    rows = zip(whole.ids, aligned(names, whole.ids), strict=True)
    return parted(whole, (holdout.split_of(name or key) for key, name in rows))


def _made(whole: Split, splits: Mapping[str, Split]) -> str:
    sizes = ", ".join(f"{len(splits[name].ids) if name in splits else 0:,} {name}" for name in SPLITS)
    unit = "image" if whole.views is None else "study"
    by = (
        f"{len(set(whole.groups.values())):,} groups"
        if whole.groups
        else f"{unit}, because nothing names a patient"
    )
    return f"The corpus has no splits, so they are made by {by}: {sizes}."
