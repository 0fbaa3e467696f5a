"""Which images are of one patient, in the corpus and as a run's folder records it."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from raycap.corpus.corpus import Corpus, Split
from raycap.metrics.intervals import patient_numbers
from raycap.store.folder import Folder
from raycap.store.shards import parquet_bytes

PATIENTS = "patients.parquet"
SIZES = "sizes"
"""The key of metrics.json that a run has if it would have written `PATIENTS`."""

Digests = dict[str, dict[str, str]]
"""By split and ID, the digests of an image's patient."""


def patients_of(split: Split, ids: Iterable[str]) -> np.ndarray | None:
    """A number for the patient of each of these IDs. None if no two share one."""
    return patient_numbers(map(dict(split.patients.items()).get, ids)) if split.patients else None


def unit_of(corpus: Corpus) -> str:
    return "study" if any(split.views is not None for split in corpus.splits.values()) else "image"


def units_of(corpus: Corpus) -> str:
    return "studies" if unit_of(corpus) == "study" else "images"


def count_patients(split: Split, ids: Collection[str]) -> int | None:
    """An image whose patient is not known counts as one more, unless none is known."""
    if not split.patients:
        return None
    return len(ids) if (numbers := patients_of(split, ids)) is None else int(numbers.max()) + 1


def sizes_of(corpus: Corpus) -> dict[str, dict[str, Any]]:
    return {
        name: {
            "unit": unit_of(corpus),
            "images": len(split.ids),
            "patients": count_patients(split, split.ids),
        }
        for name, split in corpus.splits.items()
    }


def digests_in(corpus: Corpus, splits: Collection[str]) -> Digests:
    return {
        name: dict(split.patients.items())
        for name, split in corpus.splits.items()
        if split.patients and name in splits
    }


def write_patients(out: Folder, corpus: Corpus) -> None:
    """For `compare` and `evaluate`, which then need no corpus."""
    if not (found := digests_in(corpus, corpus.splits)):
        out.unlink(PATIENTS)
        return
    columns = {
        "split": [name for name, each in found.items() for _ in each],
        "ID": [key for each in found.values() for key in each],
        "patient": [digests for each in found.values() for digests in each.values()],
    }
    out.write(PATIENTS, parquet_bytes(columns))


def read_patients(out: Folder, splits: Collection[str]) -> Digests:
    from pyarrow import parquet

    found: Digests = {}
    if out.exists(PATIENTS):
        for batch in parquet.ParquetFile(pa.BufferReader(out.read(PATIENTS))).iter_batches():
            for split, key, digests in zip(*batch.to_pydict().values(), strict=True):
                if split in splits:
                    found.setdefault(split, {})[key] = digests
    return found
