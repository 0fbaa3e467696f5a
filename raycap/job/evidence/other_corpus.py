"""Makes a labelled corpus into the one test split that `evaluate` scores a run on."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from raycap.corpus.columnar.column import Column
from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.columnar.unknown import partly_known, unknown_in
from raycap.corpus.corpus import Corpus, Split
from raycap.corpus.extra.lookup import column_names, columns_of, table_values
from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.splits import Holdout
from raycap.corpus.tables.columns import Columns
from raycap.errors import InputError
from raycap.job.spec.schema import Job
from raycap.job.workspace import as_trained_on
from raycap.progress import Progress

TEST = "test"
_ALL = Holdout(valid=0, test=1)

Keys = dict[str, dict[str, str]]
"""By split, what each of its IDs is called in the whole."""


def other_corpus(job: Job, split: str | None, progress: Progress, by_patient: bool = True) -> Corpus:
    """All of the job's corpus, or else one split of it, as the job itself would make that."""
    assert job.data
    holdout, by_patient = (job.holdout, by_patient) if split else (_ALL, True)
    corpus = open_corpus(job.data, job.columns, holdout, say=progress.say, by_patient=by_patient)
    if split is None:
        # The first note says how it was divided, which it is not.
        corpus.notes = corpus.notes[corpus.is_made :]
    elif split not in (corpus := as_trained_on(corpus, job)).splits:
        raise InputError(f"{corpus.address} has no split '{split}'. It has: {', '.join(corpus.splits)}.")
    parts = {split: corpus.splits[split]} if split else corpus.splits
    if list(parts) == [TEST]:
        return replace(corpus, splits=parts, is_made=False)
    # An ID names an image only within its split.
    counts = Counter(key for part in parts.values() for key in part.ids)
    keys = {
        name: {key: f"{name}/{key}" if counts[key] > 1 else key for key in part.ids}
        for name, part in parts.items()
    }
    whole = parts[split] if split else _joined(parts, keys)
    tables = [_PartsTables(corpus, keys)]
    return replace(corpus, splits={TEST: whole}, tables=tables, is_made=False, has_volumes={})


def relabelled(corpus: Corpus, match: Mapping[str, Any], names: Mapping[str, str]) -> Corpus:
    """In the run's labels, as `match_labels` found them. `names` are the run's."""
    renamed, gone, unknown = match["renamed"], set(match["left_out"]), match["unknown"]

    def spelled(labels: Collection[str]) -> list[str]:
        return list(dict.fromkeys(name for each in labels if (name := renamed.get(each, each)) not in gone))

    def changed(table: Mapping[str, list[str]] | None) -> Any:
        if not table or not (renamed or gone or unknown):
            return table
        rows = ((key, spelled(row), [*spelled(unknown_in(row)), *unknown]) for key, row in table.items())
        # A row whose only known labels have gone would score 1, as two empty sets do.
        return Column.of(
            {key: partly_known(own, rest) for key, own, rest in rows if own or not scored or scored - {*rest}}
        )

    test = corpus.splits[TEST]
    stated = spelled([name for origin in test.origins for name in (*origin.labels, *origin.absent)])
    scored = {name for name in stated if name in names}
    test = replace(test, concepts=changed(test.concepts), manual=changed(test.manual))
    kept = {label: name for label, name in corpus.names.items() if label not in renamed and label not in gone}
    return replace(corpus, splits={TEST: test}, names=kept | dict(names))


def _joined(parts: Mapping[str, Split], keys: Keys) -> Split:
    def merged(field: str) -> dict[str, Any]:
        tables = ((keys[name], getattr(part, field) or {}) for name, part in parts.items())
        return {own[key]: value for own, table in tables for key, value in table.items()}

    columns: dict[str, Any] = {
        field: Column.of(merged(field)) or None
        for field in ("concepts", "manual", "captions", "groups", "patients")
    }
    ids = [key for own in keys.values() for key in own.values()]
    origins = list({id(origin): origin for part in parts.values() for origin in part.origins}.values())
    return Split(ids, merged("files"), views=merged("views") or None, origins=origins, **columns)


@dataclass(frozen=True)
class _PartsTables:
    """Finds a column in the splits that the whole was made of, each of which may have its own tables."""

    corpus: Corpus
    keys: Keys

    @property
    def originals(self) -> Mapping[ImageFile, ImageFile]:
        return {export: file for tables in self.corpus.tables for export, file in tables.originals.items()}

    @property
    def columns(self) -> Columns:
        return columns_of(self.corpus)

    def rows(self, split_name: str, split: Split, names: Sequence[str]) -> Iterator[dict[str, str]]:
        for part, tables in product(self.keys, self.corpus.tables):
            yield from tables.rows(part, self.corpus.splits[part], names)

    def names(self, split_name: str, split: Split) -> Sequence[str]:
        return [name for part in self.keys for name in column_names(self.corpus, part)]

    def values(self, split_name: str, split: Split, name: str) -> dict[str, str]:
        return {
            keys[key]: value
            for part, keys in self.keys.items()
            for key, value in table_values(self.corpus, part, name).items()
        }
