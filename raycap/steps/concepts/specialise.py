"""`grow_tagger` and `alternate_tagger`: AUEB's specialisation of a tagger for one modality.

`alternate_tagger` trains each epoch on the other images and then on the modality's, and masks the concepts
that never occur in each set. As the paper describes it, the tagger then finds the modality in other images
too, so set `counted_from` and `turns`.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, cast

import numpy as np
from pydantic import Field

from raycap.errors import InputError
from raycap.steps.concepts.train_tagger import CnnTraining, Cui, TrainTagger
from raycap.steps.core.contract import Context, Facts, Input, Node
from raycap.steps.core.training import Labelled

if TYPE_CHECKING:
    from raycap.training.objective import Objective

ULTRASOUND = "C0041618"


class GrowTagger(CnnTraining):
    """The second phase: goes on from a tagger with the modality's images, and adds their concepts.

    Start from a tagger that trained `without` the modality. As the paper describes it, this step then finds
    the modality in every image, so set `rehearsal`.
    """

    kind = "grow_tagger"

    model: Annotated[str, Input("tagger")]
    """The step that trained the CNN tagger to go on from."""
    modality: Cui = ULTRASOUND
    """The CUI of the modality to specialise for. By default, ultrasound."""
    rehearsal: float = Field(0.0, ge=0)
    """Also train on this many other images for each of the modality's, and validate on all. At 0, the model
    never sees an image without the modality again, and comes to find it in every image."""

    def check(self, node: Node) -> None:
        super().check(node)
        if not isinstance(node.input("model").step, CnnTraining):
            raise InputError(f"'{self.model}' is not a CNN tagger")

    def uses(self, label: Any) -> bool:
        return bool(self.rehearsal) or self.modality in label

    def labelled(self, context: Context, rows: Node) -> tuple[Labelled, Labelled]:
        train, valid = super().labelled(context, rows)
        others = sorted(key for key, cuis in train.labels.items() if self.modality not in cuis)
        if not (own := len(train.labels) - len(others)):
            raise InputError(f"No training image has the modality {self.modality}.")
        drawn = np.random.default_rng(self.train.seed).permutation(others)
        left_out = set(drawn[round(self.rehearsal * own) :].tolist())
        kept = {key: cuis for key, cuis in train.labels.items() if key not in left_out}
        return Labelled(train.shards, kept), valid

    def describe(self, node: Node, data: Labelled) -> Facts:
        known = node.input("model").fit.facts["vocabulary"]
        return {"vocabulary": sorted({*known, *super().describe(node, data)["vocabulary"]})}

    def network(self, node: Node, facts: Facts) -> Any:
        first = node.input("model")
        return cast(CnnTraining, first.step).network(first, facts)

    def objective(
        self, node: Node, facts: Facts, data: Labelled, targets: Sequence[Sequence[int]]
    ) -> "Objective":
        from raycap.concepts.taggers.cnn import TaggerObjective
        from raycap.concepts.taggers.specialise import grow_head

        first = node.input("model")
        model = cast(CnnTraining, first.step).trained(first)
        grow_head(model, first.fit.facts["vocabulary"], facts["vocabulary"], targets)
        return TaggerObjective(model, **self.options(facts, targets))


class AlternateTagger(TrainTagger):
    kind = "alternate_tagger"

    modality: Cui = ULTRASOUND
    """The CUI of the modality to specialise for. By default, ultrasound."""
    turns: int = Field(1, ge=1, le=100_000)
    """How often an epoch goes from the other images to the modality's. With 1, it ends on them alone."""
    counted_from: int | None = Field(None, ge=1)
    """A concept that this many training images have is never masked. Without it, nothing teaches the model
    that a CT is no ultrasound."""

    def describe(self, node: Node, data: Labelled) -> Facts:
        facts = super().describe(node, data)
        if self.modality not in facts["vocabulary"]:
            raise InputError(
                f"Fewer than {self.min_count} training images have the modality {self.modality}."
            )
        return facts

    def objective(
        self, node: Node, facts: Facts, data: Labelled, targets: Sequence[Sequence[int]]
    ) -> "Objective":
        from raycap.concepts.taggers.specialise import AlternatingObjective

        modality = facts["vocabulary"].index(self.modality)
        model, options = self.started(node, facts, targets), self.options(facts, targets)
        return AlternatingObjective(model, modality, targets, self.turns, self.counted_from, **options)
