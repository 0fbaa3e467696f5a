"""`train_tagger`: AUEB's CNN-FFNN."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from raycap.concepts.matrices import indices_of, vocabulary_of
from raycap.concepts.settings import Augment
from raycap.errors import InputError
from raycap.steps.base import Facts, Input, Model, Node
from raycap.steps.context import Context
from raycap.steps.training import Encode, TrainingStep, load_weights, train
from raycap.training.settings import Training

if TYPE_CHECKING:
    from raycap.concepts.cnn import CnnTagger
    from raycap.devices import Device
    from raycap.training.objective import Objective


class TrainTagger(TrainingStep):
    kind = "train_tagger"
    yields = "tagger"
    learns = "concepts"

    images: Annotated[str, Input("pixels")]
    backbone: Annotated[str, Model()] = "efficientnet_b0.ra_in1k"
    pretrained: bool = True
    size: int | None = Field(None, ge=32)
    min_count: int = Field(1, ge=1)
    freeze_norm: bool = False
    head_rate: float = Field(1.0, gt=0)
    augment: Augment = Augment()
    train: Training = Training(epochs=100, learning_rate=1e-3, schedule="plateau")

    def model_names(self) -> dict[str, str]:
        return super().model_names() if self.pretrained else {}

    def identity(self) -> dict[str, Any]:
        return super().identity() | ({} if self.pretrained else {"backbone": self.backbone})

    def fit(self, context: Context) -> Facts:
        data = self.labelled(context, context.node.input("images"))
        labels = list(data[0].labels.values())
        vocabulary = vocabulary_of(labels, self.min_count)
        if not vocabulary:
            raise InputError(f"No concept occurs in {self.min_count} or more training images.")
        build = partial(self._objective, context.node, vocabulary, labels)
        return train(context, self, build, data) | {"vocabulary": vocabulary}

    def _model(self, node: Node, concepts: int) -> "CnnTagger":
        from raycap.concepts.cnn import CnnTagger, load_backbone

        return CnnTagger(load_backbone(node.models.get("backbone", self.backbone)), concepts, self.size)

    def _objective(
        self, node: Node, vocabulary: list[str], labels: Sequence[list[str]], device: "Device"
    ) -> tuple["Objective", Encode]:
        from raycap.concepts.cnn import TaggerObjective

        model = self._model(node, len(vocabulary))
        model.start_from_frequencies(indices_of(labels, vocabulary))
        return TaggerObjective(model, self.freeze_norm, self.head_rate, self.augment), partial(
            indices_of, vocabulary=vocabulary
        )

    def trained(self, node: Node) -> "CnnTagger":
        model = self._model(node, len(node.fit.facts["vocabulary"]))
        load_weights(model, node.fit)
        return model
