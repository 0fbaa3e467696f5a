"""Reads any column of a corpus's tables, whose rows may be images, studies or patients."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import NamedTuple

from raycap.corpus.columnar.column import Column
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import Split
from raycap.corpus.layouts.assembly import Assembly
from raycap.corpus.layouts.file_roles import SPLITS, splits_named_in
from raycap.corpus.layouts.labels.loose_tables import candidates
from raycap.corpus.layouts.listing import Files, Tree
from raycap.corpus.patients.identifiers import digests_of
from raycap.corpus.patients.sources import Finder
from raycap.corpus.tables.columns import Columns, Role, WideColumns, study_column
from raycap.corpus.tables.labels import Table, header_of, image_id, read_table
from raycap.errors import InputError
from raycap.storage_retries import patiently


class _Asking(WideColumns):
    extra: str

    def widened(self, **changed: str | None) -> Columns:
        return self.model_copy(update=changed)


class _Found(NamedTuple):
    file: ImageFile
    header: list[str]
    patient: str | None
    """The column of patients, where that is all that tells its rows apart."""


def plain(name: str) -> str:
    """What the spellings of a column's name share."""
    return "".join(name.lower().replace("_", " ").replace("-", " ").split())


class Tables:
    """The tables in one folder, zip or Parquet file. None is opened until a column is asked for."""

    def __init__(self, tree: Tree, columns: Columns, met: Files) -> None:
        self.tree, self.columns = tree.without_listings(), columns.widened()
        self._finder = Finder(assembly := Assembly(self.tree, self.columns), opens_cells=False)
        self._files = candidates(assembly, met)

    @property
    def originals(self) -> Mapping[ImageFile, ImageFile]:
        return self.tree.originals

    def names(self, split_name: str, split: Split) -> list[str]:
        return [name for each in self._of(split_name, split) for name in each.header if name.strip()]

    def values(self, split_name: str, split: Split, name: str) -> dict[str, str]:
        """Where several tables have the column, an ID has the first value that is not blank."""
        found: dict[str, str] = {}
        for each in self._of(split_name, split):
            alike = [own for own in each.header if plain(own) == plain(name)]
            if alike:
                table = self._read(each, name if name in alike else alike[0])
                if each.patient:
                    values = _by_patient(table.values["extra"], split)
                elif split.views is not None:
                    values = self._of_studies(table, split)
                else:
                    values = self._of_images(table, split_name, split)
                found = {key: value for key, value in values.items() if value} | found
        return found

    def rows(self, split_name: str, split: Split, names: Sequence[str]) -> Iterator[dict[str, str]]:
        """Every row of each table, whether or not its image is there, with those of the columns it has."""
        for each in self._of(split_name, split):
            spelled = {plain(own): own for own in each.header}
            columns = {
                name: self._read(each, spelled[plain(name)]).values["extra"].values()
                for name in names
                if plain(name) in spelled and not each.patient
            }
            yield from (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))

    @cached_property
    def _found(self) -> dict[str, _Found]:
        """A file that is no table of images, studies or patients is passed over."""
        found: dict[str, _Found] = {}
        keys: tuple[Role, ...] = ("patient", "id")
        for name, file in self._files.items():
            for key in keys:
                with suppress(InputError):
                    source = self.tree.source(file)
                    header = patiently(f"read {source}", partial(header_of, source, self.columns, key))
                    at = self.columns.among(header, [key]).get("patient")
                    found[name] = _Found(file, header, None if at is None else header[at])
        return found

    def _of(self, split_name: str, split: Split) -> Iterator[_Found]:
        """An ID names an image only within its split, so another split's table says nothing of it.

        A split that was drawn from train and valid together has no `origins`, and has the tables of both.
        """
        is_drawn = split_name in ("train", "valid", "dev") and not split.origins
        homes = {"train", "valid"} if is_drawn else {split_name} if split_name in SPLITS else set(SPLITS)
        own = {origin.file for origin in split.origins}
        for name, each in self._found.items():
            if self.tree.shown(each.file) in own or homes & set(splits_named_in(name) or SPLITS):
                yield each

    def _read(self, found: _Found, column: str) -> Table:
        source, key = self.tree.source(found.file), {"id": found.patient} if found.patient else {}
        columns = _Asking(**self.columns.model_dump() | key, extra=column)
        return patiently(f"read {source}", lambda: read_table(source, ("extra",), columns, ("study",)))

    def _of_images(self, table: Table, split_name: str, split: Split) -> Mapping[str, str]:
        values, paths = table.values["extra"], self._finder.paths(split)
        if not table.is_by_study:
            return self._finder.moved(values, split, paths)
        found = dict(values.moved_to(split.file_table.ids).items())
        for each in self._of(split_name, split):
            name = self.columns.study or study_column(each.header)
            if name and plain(name) in map(plain, each.header):
                studies = self._read(each, name).values["extra"]
                rows = self._finder.moved(studies, split, paths).items()
                found |= {key: own for key, study in rows if (own := values.get(image_id(study)))}
        return found

    def _of_studies(self, table: Table, split: Split) -> Mapping[str, str]:
        """A study whose images differ has all their values, such as "AP; LATERAL"."""
        values, ids = table.values["extra"], split.file_table.ids
        if studies := table.values.get("study"):
            pairs = zip(studies.items(), values.values(), strict=True)
            joined = _joined((image_id(study) or key, value) for (key, study), value in pairs)
            return Column.of(joined).moved_to(ids)
        if direct := values.moved_to(ids):
            return direct
        views = [(study, file) for study, files in (split.views or {}).items() for file in files]
        # With a tab, which no ID in a table has, the images are found by their paths alone.
        files = {f"\t{number}": file for number, (_, file) in enumerate(views)}
        images = Split(list(files), files)
        by_image = self._finder.moved(values, images, self._finder.paths(images))
        return _joined((views[int(number)][0], value) for number, value in by_image.items())


def _joined(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    gathered = defaultdict(set)
    for key, value in pairs:
        if value:
            gathered[key].add(value)
    return {key: "; ".join(sorted(values)) for key, values in gathered.items()}


def _by_patient(values: Mapping[str, str], split: Split) -> Mapping[str, str]:
    by_digest = {
        digest: value for name, value in values.items() for digest in digests_of([("column", name)]).split()
    }
    return {
        key: next(filter(None, map(by_digest.get, digests.split())), "")
        for key, digests in (split.patients or {}).items()
    }
