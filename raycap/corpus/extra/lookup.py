"""Asks a corpus for a column by its name."""

from raycap.corpus.corpus import Corpus
from raycap.corpus.extra.headers import header_values, tag_named
from raycap.corpus.extra.tables import plain
from raycap.errors import InputError, sample

_MOST_NAMED = 60


def column_names(corpus: Corpus, split: str) -> list[str]:
    """The columns of all the tables that describe this split."""
    own = corpus.split(split)
    return list(dict.fromkeys(name for tables in corpus.tables for name in tables.names(split, own)))


def column_of(corpus: Corpus, split: str, name: str) -> dict[str, str]:
    """Each ID's text in the column of that name, or else in the DICOM header with that keyword.

    Letter case, spaces, `_` and `-` do not matter. An ID whose value is blank or missing is left out.
    """
    own, names = corpus.split(split), column_names(corpus, split)
    if plain(name) in map(plain, names):
        found: dict[str, str] = {}
        for tables in corpus.tables:
            found = tables.values(split, own, name) | found
        return found
    originals = {export: file for tables in corpus.tables for export, file in tables.tree.originals.items()}
    if (tag := tag_named(name)) is not None and (found := header_values(corpus.fs, own, tag, originals)):
        return {key: value for key, value in found.items() if value}
    header = "That is no DICOM keyword either" if tag is None else "No image has that DICOM header either"
    columns = f"The columns are: {sample(names, _MOST_NAMED)}." if names else "No table describes the images."
    where = f" for the split '{split}'" if len(corpus.splits) > 1 else ""
    raise InputError(f"{corpus.address} has no column '{name}'{where}. {header}. {columns}")
