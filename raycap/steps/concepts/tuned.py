"""Steps that are fitted to another step's scores, on images that its model has not trained on."""

from typing import TYPE_CHECKING, cast

import numpy as np

from raycap.concepts.matrices import Gold, gold_of
from raycap.errors import InputError
from raycap.steps.core.contract import Context, Node
from raycap.steps.core.learner import Learner
from raycap.steps.images.split import Split
from raycap.store.shards import read_all


class Tuned(Learner):
    """A subclass has the fields `scores` and `tune_on`."""

    learns = "concepts"

    if TYPE_CHECKING:
        tune_on: str

    def fit_splits(self) -> tuple[str, ...]:
        return self.corpus_splits(self.tune_on)

    def check(self, node: Node) -> None:
        if not self.fits or self.tune_on != "valid":
            return
        own = node.inputs.get("split", [])
        what, fixed = ("threshold", " or a fixed `value`") if self.yields == "concepts" else ("step", "")
        for learner in node.input("scores").lineage():
            draw = learner.inputs.get("split", [])
            if any(cast(Split, each.step).valid == 0 for each in draw):
                raise InputError(
                    f"'{learner.step_name}' trained on all images, so none is left to tune this {what} "
                    "on. Run the job without that `split`, and then `raycap refit` the run. Or give this "
                    f"step `tune_on: dev`{fixed}"
                )
            if isinstance(learner.step, Learner) and draw != own:
                raise InputError(
                    f"'{learner.step_name}' trained on images that this {what} would be tuned on. Give "
                    f"both the same `split`, or this step `tune_on: dev`{fixed}"
                )

    def labelled_scores(self, context: Context) -> tuple[np.ndarray, Gold, list[str]]:
        """The scores of the images to tune on, their gold, and the label of each column."""
        source = context.node.input("scores")
        shards, labels = self.part(context, source, self.tune_on)
        rows, vocabulary = read_all(shards, only=labels), source.vocabulary(self.fit_splits()[0])
        if not rows.ids:
            raise InputError(f"No image of the {self.tune_on} split is both readable and labelled.")
        return rows.values, gold_of([labels[key] for key in rows.ids], vocabulary), vocabulary
