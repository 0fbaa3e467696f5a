"""`import_captions`: captions from the user's own models."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from raycap.corpus.tables.labels import read_captions
from raycap.corpus.tables.matrices import require_distinct
from raycap.errors import sample
from raycap.steps.captions.stored_thoughts import THOUGHTS_IN_CAPTIONS
from raycap.steps.core.contract import Context, Facts, File, Step
from raycap.steps.core.given_rows import store_given_rows
from raycap.store.shards import Rows
from raycap.thoughts import answer_in


class ImportCaptions(Step):
    kind = "import_captions"
    yields = "captions"
    corrections = (THOUGHTS_IN_CAPTIONS,)

    files: Annotated[list[str], File()] = Field(min_length=1)
    """Tables of IDs and captions. Together they hold every image of the splits that the job needs."""

    def may_import_torch(self) -> bool:
        return False

    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        pairs = [pair for file in self.files for pair in read_captions(file).items()]
        ids = [key for key, _ in pairs]
        require_distinct(ids, "IDs", sample(self.files))
        captions = [[" ".join(answer.split())] if (answer := answer_in(text)) else [] for _, text in pairs]
        store_given_rows(context, splits, Rows(ids, captions), sample(self.files))
        return {split: {} for split in splits}
