"""`concept_vectors`: a pretrained vector for each CUI, from a table or from an encoder of its name."""

from typing import Annotated, Any, Literal

import numpy as np

from raycap.corpus.corpus import Corpus
from raycap.corpus.tables.concept_cells import spelled_as
from raycap.corpus.tables.matrices import read_matrix, require_distinct
from raycap.errors import InputError
from raycap.models import kinds
from raycap.steps.core.contract import Context, Facts, File, Model, Node, Step
from raycap.store.shards import Rows, Shard


class ConceptVectors(Step):
    kind = "concept_vectors"
    yields = "vectors"

    model: Annotated[str, Model(kinds.TEXT)] = "ncbi/MedCPT-Query-Encoder"
    """The text encoder that reads each concept's name: a hub name or a folder."""
    pooling: Literal["first", "mean"] = "first"
    """MedCPT is read at its `first` token. A sentence encoder, such as MiniLM, needs the `mean` of all."""
    file: Annotated[str | None, File()] = None
    """A table such as cui2vec's, which is then used in place of the model."""

    def model_names(self) -> dict[str, str]:
        return {} if self.file else super().model_names()

    def still_reads(self, name: str) -> bool:
        return False

    def also_reads(self, corpus: Corpus) -> Any:
        return (corpus.named_labels or None) if self.file else corpus.names

    def fit(self, context: Context) -> Facts:
        if self.file:
            matrix = read_matrix(self.file)
            named = context.corpus.named_labels
            cuis = spelled_as(named, matrix.rows) if named else [cui.upper() for cui in matrix.rows]
            rows = Rows(cuis, matrix.values)
            require_distinct(rows.ids, "CUIs", self.file)
        else:
            from raycap.retrieval.texts import embed_texts

            if not (names := context.corpus.names):
                raise InputError(
                    f"{context.corpus.address} has no cui_mapping.csv, so its concepts have no names."
                )
            source = context.node.models["model"]
            rows = Rows(list(names), embed_texts(source, list(names.values()), self.pooling))
        Shard(context.node.fit, 0, False).write(rows)
        return {"concepts": len(rows.ids)}


def vectors_of(node: Node) -> dict[str, np.ndarray]:
    return dict(zip(*Shard(node.fit, 0, False).read(), strict=True))
