"""`train_probe`: a linear probe on stored embeddings."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from raycap.steps.concepts.concept_training import MultiLabelTraining
from raycap.steps.core.contract import Facts, Input, Node
from raycap.steps.core.training import Labelled
from raycap.store.shards import RowReader
from raycap.training.settings import Training

if TYPE_CHECKING:
    from raycap.concepts.taggers.probe import Probe
    from raycap.training.objective import Objective

_STANDARDISING_IMAGES = 4096


class TrainProbe(MultiLabelTraining):
    kind = "train_probe"
    rows_field = "embeddings"

    embeddings: Annotated[str, Input("embeddings")]
    """The step that gives the embeddings."""
    dropout: float = Field(0.2, ge=0, lt=1)
    """The dropout rate on the embeddings."""
    train: Training = Training(
        epochs=30, batch_size=64, learning_rate=2e-3, weight_decay=0.01, schedule="cosine"
    )
    """The settings of training: epochs, batch size, learning rate and so on."""

    def describe(self, node: Node, data: Labelled) -> Facts:
        width = RowReader(data.shards).read(list(data.labels)[:1]).shape[1]
        return super().describe(node, data) | {"width": width}

    def network(self, node: Node, facts: Facts) -> "Probe":
        from raycap.concepts.taggers.probe import Probe

        return Probe(facts["width"], len(facts["vocabulary"]), self.dropout)

    def objective(
        self, node: Node, facts: Facts, data: Labelled, targets: Sequence[Sequence[int]]
    ) -> "Objective":
        from raycap.concepts.taggers.multilabel import MultiLabelObjective, start_from_frequencies

        model, ids = self.network(node, facts), list(data.labels)
        model.standardise(RowReader(data.shards).read(ids[:: len(ids) // _STANDARDISING_IMAGES + 1]))
        start_from_frequencies(model.head, targets)
        return MultiLabelObjective(model, self.loss_function(facts, targets))
