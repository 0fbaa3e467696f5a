"""Writes embeddings.parquet a few shards at a time, so that the driver never holds all the vectors."""

import pyarrow as pa

from raycap.pieces import pieces_of
from raycap.steps.core.contract import Node
from raycap.store.folder import Folder
from raycap.store.shards import read_all

EMBEDDINGS = "embeddings.parquet"
_SHARDS_IN_A_GROUP = 64


def write_embeddings(out: Folder, node: Node, split: str) -> str:
    """Returns the file's address. It has no row for an image that could not be read."""
    from pyarrow import parquet

    shards = node.shards(split)
    width = next(rows for shard in shards if (rows := shard.read()).ids).values.shape[1]
    schema = pa.schema({"ID": pa.string(), "embedding": pa.list_(pa.float32(), width)})
    with (
        out.writing(EMBEDDINGS, b"") as file,
        parquet.ParquetWriter(file, schema, compression="none", use_dictionary=False) as writer,
    ):
        for part in pieces_of(len(shards), _SHARDS_IN_A_GROUP):
            if (rows := read_all(shards[part.start : part.stop])).ids:
                vectors = pa.FixedSizeListArray.from_arrays(rows.values.ravel(), width)
                writer.write_table(pa.table([rows.ids, vectors], schema=schema))
    return f"{out.address}/{EMBEDDINGS}"
