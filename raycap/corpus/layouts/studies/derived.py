"""Notes on the DICOM objects of a corpus that are no pictures of a patient, such as dose screens."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from raycap.corpus.corpus import Split
from raycap.corpus.images.purposes import Purpose, wanted
from raycap.corpus.layouts.listing import Tree
from raycap.errors import sample


def derived_objects(tree: Tree, splits: Collection[Split]) -> Iterator[str]:
    passed_over, alone = dict[str, Purpose](), dict[str, Purpose]()
    for split in splits if tree.derived else ():
        for key in split.ids:
            names = list(map(tree.shown, split.images_of(key)))
            purposes = [tree.derived.get(name, "pictures") for name in names]
            kept = set(wanted(purposes))
            for place, (name, purpose) in enumerate(zip(names, purposes, strict=True)):
                if place not in kept:
                    passed_over[name] = purpose
                elif purpose not in ("pictures", "reformats", "raw images"):
                    alone[name] = purpose
    if passed_over:
        yield f"Passed over {_counted(passed_over)} in studies with better images: {sample(passed_over)}"
    if alone:
        yield f"Models see {_counted(alone)}, as their rows have no other images: {sample(alone)}"


def _counted(files: Mapping[str, Purpose]) -> str:
    counts = ", ".join(f"{purpose}: {count:,}" for purpose, count in Counter(files.values()).most_common())
    return f"{len(files):,} derived DICOM objects ({counts})"
