"""Writes one small corpus in the ways that people have it."""

import csv
import io
import tarfile
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from raycap.corpus.corpus import content_of

SIZES = {"train": 12, "valid": 3, "test": 4}


def png(seed, side=16, kind="PNG"):
    content = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side), np.uint8)).save(content, kind)
    return content.getvalue()


def rows_of(split):
    """ID, image, caption and CUIs."""
    base = 100 * list(SIZES).index(split)
    return [
        (f"im_{split}_{n}", png(base + n), f'View {n}, "left"; a|b', [f"C{n % 3}", "C77"][: n % 3])
        for n in range(SIZES[split])
    ]


def table(header, rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([header, *rows])
    return text.getvalue().encode()


def captions(split, header=("ID", "Caption"), delimiter=","):
    return table(header, [(key, text) for key, _, text, _ in rows_of(split)], delimiter)


def concepts(split, header=("ID", "CUIs"), delimiter=","):
    return table(header, [(key, ";".join(cuis)) for key, _, _, cuis in rows_of(split)], delimiter)


def pictures(split, folder=""):
    return {f"{folder}{key}.png": content for key, content, _, _ in rows_of(split)}


def zipped(files, method=zipfile.ZIP_DEFLATED):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", method) as archive:
        for name, held in files.items():
            archive.writestr(name, held)
    return content.getvalue()


def tarred(files, form=tarfile.PAX_FORMAT):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w", format=form) as archive:
        for name, held in files.items():
            held = held.encode() if isinstance(held, str) else held
            (entry := tarfile.TarInfo(name)).size = len(held)
            archive.addfile(entry, io.BytesIO(held))
    return content.getvalue()


def parquet(columns, row_group_size=4):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content, row_group_size=row_group_size)
    return content.getvalue()


def hub_file(rows):
    return parquet(
        {
            "image": [{"bytes": content, "path": f"{key}.jpg"} for key, content, _, _ in rows],
            "image_id": [row[0] for row in rows],
            "caption": [row[2] for row in rows],
            "cui": [row[3] or ["nan"] for row in rows],
        }
    )


def saved(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def held_by(corpus):
    """In the form of `rows_of`."""
    return {
        name: [
            (key, content_of(corpus.fs, split.files[key]), split.captions[key], split.concepts[key])
            for key in split.ids
        ]
        for name, split in corpus.splits.items()
    }
