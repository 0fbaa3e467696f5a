"""Splits the labelled images anew, so that each part has the same concepts and caption lengths."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from hashlib import sha256
from itertools import chain
from typing import Any, Self

import numpy as np
from pydantic import Field, model_validator

from raycap.corpus.columnar.arrays import positions, taken, texts
from raycap.corpus.columnar.column import Column
from raycap.corpus.columnar.texts import Texts
from raycap.corpus.corpus import Corpus, Split
from raycap.errors import InputError, sample
from raycap.settings import Settings

LENGTH_BANDS = 10


class Resplit(Settings):
    """Shares of the pooled train and valid images. The defaults are AUEB's 75/10/15."""

    valid: float = Field(0.10, gt=0, lt=1)
    """The share of the pooled images that validates."""
    dev: float = Field(0.15, gt=0, lt=1)
    """The share that is held out as the dev split."""
    seed: int = Field(0, ge=0)
    """Another seed gives another draw."""

    @model_validator(mode="after")
    def _leaves_training_images(self) -> Self:
        if self.valid + self.dev >= 1:
            raise ValueError("valid and dev leave no images to train on")
        return self


class Holdout(Settings):
    """The shares that a corpus with no splits of its own gives to valid and test."""

    valid: float = Field(0.10, ge=0, lt=1)
    """The share of the labelled images that validates."""
    test: float = Field(0.10, ge=0, le=1)
    """The share that is held out as the test split."""
    seed: int = Field(0, ge=0)
    """Another seed gives another draw."""

    @model_validator(mode="after")
    def _at_most_all(self) -> Self:
        if self.valid + self.test > 1:
            raise ValueError("valid and test add up to more than 1")
        return self

    def split_of(self, name: str) -> str:
        """By a hash of an image's or a group's name alone, so that adding images moves none."""
        digest = sha256(f"{self.seed}:{name}".encode()).digest()
        draw = int.from_bytes(digest[:6]) / 2**48
        return "test" if draw < self.test else "valid" if draw < self.test + self.valid else "train"


def resplit(corpus: Corpus, settings: Resplit) -> Corpus:
    """The corpus with new train, valid and dev splits. Its test split stays as it is."""
    pool = pooled(corpus)
    shares = {"train": 1 - settings.valid - settings.dev, "valid": settings.valid, "dev": settings.dev}
    drawn = stratified(pool, shares, settings.seed)
    parts = {name: subset(pool, positions(texts(ids), Texts(pool.ids).array)) for name, ids in drawn.items()}
    return replace(
        corpus, splits=parts | {name: split for name, split in corpus.splits.items() if name not in parts}
    )


def pooled(corpus: Corpus) -> Split:
    splits = [corpus.splits[name] for name in ("train", "valid") if name in corpus.splits]
    ids = [key for split in splits for key in split.ids]
    if not ids:
        raise InputError(f"{corpus.address} has no train or valid images to split.")
    if shared := [key for key, count in Counter(ids).items() if count > 1]:
        raise InputError(f"train and valid cannot be pooled, because both have the IDs {sample(shared)}.")

    def merged(name: str) -> Any:
        return dict(chain.from_iterable((getattr(split, name) or {}).items() for split in splits))

    concepts, manual, captions, groups, patients = (
        Column.of(merged(name)) or None for name in ("concepts", "manual", "captions", "groups", "patients")
    )
    return Split(
        ids,
        merged("files"),
        concepts,
        manual,
        captions,
        groups=groups,
        views=merged("views") or None,
        patients=patients,
    )


def subset(pool: Split, rows: np.ndarray) -> Split:
    """These rows of the pool. Their labels come in the order of their IDs."""
    whole = pool.file_table.ids
    ids = Texts(taken(whole.array, rows))

    def kept(table: Mapping[str, Any] | None) -> Any:
        if not isinstance(table, Column):
            return {key: table[key] for key in ids if table and key in table} or None
        cells = table.rows[rows] if table.ids is whole else table.moved_to(ids).rows
        return Column(ids, table.cells, cells) or None

    labels = kept(pool.concepts), kept(pool.manual), kept(pool.captions)
    views = None if pool.views is None else kept(pool.views) or {}
    files = pool.file_table.picked(rows, ids)
    # A copy, so that a worker that is sent a few rows is not sent every patient with them.
    patients = kept(pool.patients)
    patients = patients and Column.of(patients).copied()
    part = Split(
        ids, files, *labels, groups=kept(pool.groups), origins=pool.origins, views=views, patients=patients
    )
    # A prior may be the report of a row that is not among these.
    part.text = {name: kept(column) or {} for name, column in pool.text.items()}
    return part


def stratified(pool: Split, shares: Mapping[str, float], seed: int) -> dict[str, list[str]]:
    """Each part's IDs, in the pool's order. A part's size is its share, to the nearest image.

    Where images have groups, it is the groups that are dealt and counted.
    """
    lengths = [len((pool.captions or {}).get(key, "").split()) for key in pool.ids]
    bands = np.searchsorted(np.quantile(lengths, np.linspace(0, 1, LENGTH_BANDS + 1)[1:-1]), lengths).tolist()
    units = [(pool.groups or {}).get(key) or row for row, key in enumerate(pool.ids)]
    strata: dict[Hashable, list[Hashable]] = defaultdict(list)
    for unit, key, band in zip(units, pool.ids, bands, strict=True):
        strata[unit] += [*(pool.concepts or {}).get(key, ()), band]
    sizes = np.diff(np.rint(np.cumsum([0, *shares.values()]) * len(strata))).astype(int).tolist()
    if 0 in sizes:
        counted = f"{len(strata):,} {'groups' if pool.groups else 'images'}"
        raise InputError(f"{counted} are too few to give '{list(shares)[sizes.index(0)]}' any.")
    parts = dict(zip(strata, _deal(list(strata.values()), sizes, np.random.default_rng(seed)), strict=True))
    return {
        name: [key for key, unit in zip(pool.ids, units, strict=True) if parts[unit] == index]
        for index, name in enumerate(shares)
    }


def _deal(strata: Sequence[Sequence[Hashable]], sizes: list[int], rng: np.random.Generator) -> list[int]:
    """Each image goes to the part that is furthest behind on its strata. Those with rare strata go first."""
    totals = Counter(chain(*strata))
    order = sorted(
        rng.permutation(len(strata)).tolist(), key=lambda row: min(totals[each] for each in strata[row])
    )
    shares, room = [size / len(strata) for size in sizes], list(sizes)
    owed: dict[Hashable, list[float]] = defaultdict(lambda: [0.0] * len(sizes))
    dealt = [0] * len(strata)
    for row in order:
        accounts = [owed[each] for each in strata[row]]
        behind = [
            sum(column) + share * len(accounts) for share, *column in zip(shares, *accounts, strict=True)
        ]
        dealt[row] = chosen = max((part for part, left in enumerate(room) if left), key=behind.__getitem__)
        room[chosen] -= 1
        for account in accounts:
            for part, share in enumerate(shares):
                account[part] += share
            account[chosen] -= 1
    return dealt
