"""Asks a corpus for a column by its name."""

from raycap.corpus.corpus import Corpus
from raycap.corpus.extra.headers import header_values, tag_named
from raycap.corpus.extra.tables import plain
from raycap.corpus.tables.columns import USUAL, Columns
from raycap.errors import InputError, sample

_MOST_NAMED = 60


def column_names(corpus: Corpus, split: str) -> list[str]:
    """The columns of all the tables that describe this split."""
    own = corpus.split(split)
    return list(dict.fromkeys(name for tables in corpus.tables for name in tables.names(split, own)))


def columns_of(corpus: Corpus) -> Columns:
    """The settings by which its tables were read."""
    return corpus.tables[0].columns if corpus.tables else USUAL.widened()


def column_of(corpus: Corpus, split: str, name: str) -> dict[str, str]:
    """Each ID's text in the column of that name, or else in the DICOM header with that keyword.

    Letter case, spaces, `_` and `-` do not matter. An ID whose value is blank or missing is left out.
    """
    if _is_in_a_table(corpus, split, name):
        return table_values(corpus, split, name)
    originals = {export: file for tables in corpus.tables for export, file in tables.originals.items()}
    if (tag := tag_named(name)) is None or not (
        found := header_values(corpus.fs, corpus.split(split), tag, originals)
    ):
        raise _lacking(corpus, split, name)
    return {key: value for key, value in found.items() if value}


def table_values(corpus: Corpus, split: str, name: str) -> dict[str, str]:
    """As `column_of`, from the tables alone. Empty if none has the column."""
    found: dict[str, str] = {}
    for tables in corpus.tables:
        found = tables.values(split, corpus.split(split), name) | found
    return found


def require_column(corpus: Corpus, split: str, name: str) -> None:
    """Refuses a name that is no column and no DICOM keyword, without reading any image."""
    if not _is_in_a_table(corpus, split, name) and tag_named(name) is None:
        raise _lacking(corpus, split, name)


def _is_in_a_table(corpus: Corpus, split: str, name: str) -> bool:
    return plain(name) in map(plain, column_names(corpus, split))


def _lacking(corpus: Corpus, split: str, name: str) -> InputError:
    names, is_keyword = column_names(corpus, split), tag_named(name) is not None
    header = "No image has that DICOM header either" if is_keyword else "That is no DICOM keyword either"
    columns = f"The columns are: {sample(names, _MOST_NAMED)}." if names else "No table describes the images."
    where = f" for the split '{split}'" if len(corpus.splits) > 1 else ""
    return InputError(f"{corpus.address} has no column '{name}'{where}. {header}. {columns}")
