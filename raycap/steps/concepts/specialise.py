"""`grow_tagger` and `alternate_tagger`: AUEB's specialisation of a tagger for one modality."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any, cast

from raycap.errors import InputError
from raycap.steps.concepts.train_tagger import CnnTraining, Cui, TrainTagger
from raycap.steps.core.contract import Facts, Input, Node
from raycap.steps.core.training import Labelled

if TYPE_CHECKING:
    from raycap.training.objective import Objective

ULTRASOUND = "C0041618"


class GrowTagger(CnnTraining):
    """The second phase: goes on from a tagger with the modality's images alone, and adds their concepts."""

    kind = "grow_tagger"

    model: Annotated[str, Input("tagger")]
    """The step that trained the CNN tagger to go on from."""
    modality: Cui = ULTRASOUND
    """The CUI of the modality to specialise for. By default, ultrasound."""

    def check(self, node: Node) -> None:
        super().check(node)
        if not isinstance(node.input("model").step, CnnTraining):
            raise InputError(f"'{self.model}' is not a CNN tagger")

    def uses(self, label: Any) -> bool:
        return self.modality in label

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
        return TaggerObjective(model, **self.options())


class AlternateTagger(TrainTagger):
    kind = "alternate_tagger"

    modality: Cui = ULTRASOUND
    """The CUI of the modality to specialise for. By default, ultrasound."""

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
        return AlternatingObjective(self.started(node, facts, targets), modality, targets, **self.options())
