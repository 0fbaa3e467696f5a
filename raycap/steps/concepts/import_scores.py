"""`import_scores`: score matrices from the user's own models.

A Parquet, CSV or TSV file has a column `ID` and a column for each concept. An .npz file has the arrays `ids`,
`cuis` and `scores`.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from raycap.concepts.matrices import widened
from raycap.corpus.corpus import Corpus
from raycap.corpus.tables.concept_cells import CUI, spelled_as
from raycap.corpus.tables.labels import image_id
from raycap.corpus.tables.matrices import read_matrix, require_distinct
from raycap.errors import InputError, sample
from raycap.steps.core.contract import Context, Facts, File, Node, Step
from raycap.steps.core.given_rows import store_given_rows
from raycap.store.shards import Rows


class ImportScores(Step):
    kind = "import_scores"
    yields = "scores"

    files: Annotated[list[str], File()] = Field(min_length=1)
    """Tables of scores. Together they hold a row for every image of the splits that the job needs, in any
    order."""

    def may_import_torch(self) -> bool:
        return False

    def rows_also_read(self, node: Node, corpus: Corpus, split: str) -> Any:
        return corpus.named_labels or None

    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        rows, vocabulary = self._read(context.corpus.named_labels)
        store_given_rows(context, splits, rows, sample(self.files))
        return {split: {"vocabulary": vocabulary} for split in splits}

    def _read(self, named: Sequence[str]) -> tuple[Rows, list[str]]:
        ids: list[str] = []
        parts, vocabulary = [], None
        for file in self.files:
            matrix = read_matrix(file)
            cuis = spelled_as(named, matrix.columns)
            if wrong := [cui for cui in cuis if cui not in named and not CUI.fullmatch(cui)]:
                wanted = f"among the corpus's labels ({sample(named, 40)})" if named else "CUIs"
                raise InputError(f"{file}: these columns are not {wanted}: {sample(wrong)}.")
            require_distinct(cuis, "labels" if named else "CUIs", file)
            vocabulary = vocabulary or sorted(cuis)
            if differing := sorted(set(cuis) ^ set(vocabulary)):
                raise InputError(f"{file} and {self.files[0]} do not both have the CUIs {sample(differing)}.")
            ids += map(image_id, matrix.rows)
            parts.append(widened(matrix.values, cuis, vocabulary))
        require_distinct(ids, "IDs", sample(self.files))
        return Rows(ids, parts[0] if len(parts) == 1 else np.concatenate(parts)), vocabulary or []
