"""One corpus in each form that brings its own images. Each takes its folder, and one to write to."""

import json
import os

import pandas as pd
import pyarrow as pa

from raycap.corpus.layouts.discover import open_corpus
from tests.corpus.saving import parquet, saved, table, tarred


def records(source, image="bytes"):
    """With the image as its bytes or its path, in an order that is not that of the IDs."""
    found = []
    for name, split in open_corpus(source).splits.items():
        for key in list(split.ids)[::-1]:
            path = split.files[key].path
            with open(path, "rb") as file:
                held = file.read() if image == "bytes" else path
            labels = {"caption": split.captions[key], "cuis": list(split.concepts[key]), "split": name}
            found.append({"ID": key, "image": held, **labels})
    return found


def without(rows, *names):
    return [{name: value for name, value in row.items() if name not in names} for row in rows]


def by_split(rows):
    splits = dict.fromkeys(row["split"] for row in rows)
    return {name: without([row for row in rows if row["split"] == name], "split") for name in splits}


def as_csv(rows, path_column="path"):
    header = [path_column if name == "image" else name for name in rows[0]]
    return table(header, [[";".join(v) if isinstance(v, list) else v for v in row.values()] for row in rows])


def hugging_face(rows):
    import datasets

    return datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())


def hugging_face_splits(source):
    import datasets

    splits = by_split(without(records(source, "path"), "ID"))
    splits["validation"] = splits.pop("valid")
    return datasets.DatasetDict({name: hugging_face(rows).shuffle(0) for name, rows in splits.items()})


def saved_to_disk(source, folder):
    hugging_face_splits(source).save_to_disk(folder, num_shards={"train": 2, "validation": 1, "test": 1})
    return folder


def hugging_face_parquet(source, folder):
    rows = [row | {"image": {"bytes": None, "path": row["image"]}} for row in records(source, "path")]
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    columns = {
        name: pa.array([row[name] for row in rows], kind if name == "image" else None) for name in rows[0]
    }
    return saved(folder, {"data/all.parquet": parquet(columns)})


def shards(source, folder):
    files = {}
    for name, rows in by_split(records(source)).items():
        for number, part in enumerate((rows[::2], rows[1::2])):
            members = {}
            for row in part:
                members[f"./{row['ID']}.png"], members[f"./{row['ID']}.txt"] = row["image"], row["caption"]
                members[f"./{row['ID']}.json"] = json.dumps({"cuis": row["cuis"], "size": {"width": 16}})
            files[f"{name}-{number:06}.tar"] = tarred(members)
    return saved(folder, files)


def shards_beside_tables(source, folder):
    files = {path.name: path.read_bytes() for path in source.glob("*.csv")}
    for name, rows in by_split(records(source)).items():
        files[f"shards/{name}-0.tar"] = tarred({f"{row['ID']}.png": row["image"] for row in rows})
    return saved(folder, files)


def whole_tar(source, folder):
    files = {f"all/{path.relative_to(source)}": path.read_bytes() for path in source.rglob("*.*")}
    return saved(folder, {"corpus.tar": tarred(files)}) / "corpus.tar"


def relative_list(source, folder):
    rows = [row | {"image": os.path.relpath(row["image"], folder)} for row in records(source, "path")]
    return saved(folder, {"list.csv": as_csv(rows, "File Path")}) / "list.csv"


def one_file(name, content):
    return lambda source, folder: saved(folder, {name: content(records(source, "path"))}) / name


ON_DISK = {
    "csv": one_file("list.csv", as_csv),
    "csv of nothing but paths and labels": one_file(
        "a.csv", lambda rows: as_csv(without(rows, "ID", "split"))
    ),
    "csv of relative paths": relative_list,
    "csv for each split": lambda source, folder: saved(
        folder,
        {f"{name}.csv": as_csv(rows, "url") for name, rows in by_split(records(source, "path")).items()},
    ),
    "json lines": one_file("list.jsonl", lambda rows: "\n".join(map(json.dumps, rows))),
    "parquet of paths": one_file(
        "list.parquet", lambda rows: parquet(pa.Table.from_pylist(rows).to_pydict())
    ),
    "parquet of hugging face's paths": hugging_face_parquet,
    "save_to_disk": saved_to_disk,
    "shards": shards,
    "shards beside tables": shards_beside_tables,
    "one tar file": whole_tar,
}
IN_MEMORY = {
    "arrow": lambda source, folder: pa.Table.from_pylist(records(source)),
    "arrow stream of paths": lambda source, folder: pa.Table.from_pylist(records(source, "path")).to_reader(
        5
    ),
    "pandas": lambda source, folder: (
        pd.DataFrame(records(source)).set_index("ID").astype({"split": "category"})
    ),
    "pandas for each split": lambda source, folder: {
        name: pd.DataFrame(without(rows, "ID")) for name, rows in by_split(records(source, "path")).items()
    },
    "hugging face": lambda source, folder: hugging_face(records(source)).shuffle(0),
    "hugging face for each split": lambda source, folder: hugging_face_splits(source),
}
FORMS = ON_DISK | IN_MEMORY
