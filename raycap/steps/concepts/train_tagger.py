"""`train_tagger`: AUEB's CNN-FFNN."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, cast

from pydantic import Field, StringConstraints

from raycap.concepts.settings import Augment
from raycap.engine.resources import Placement
from raycap.models import kinds
from raycap.plugins.names import reference_of
from raycap.pretrained import Source
from raycap.sizing import memory, shapes
from raycap.sizing.encoders import backbone_of
from raycap.sizing.memory import Estimate
from raycap.sizing.shapes import Weights
from raycap.sizing.sizes import Sizes, Unknown
from raycap.steps.concepts.concept_training import MultiLabelTraining
from raycap.steps.core.contract import Facts, Input, Model, Node
from raycap.steps.core.training import Labelled
from raycap.steps.images.decode import decoder_of, views_of
from raycap.training.settings import Training

if TYPE_CHECKING:
    from raycap.concepts.taggers.cnn import CnnTagger
    from raycap.training.objective import Objective

Cui = Annotated[str, StringConstraints(pattern=r"^[Cc][0-9]+$", to_upper=True)]


class CnnTraining(MultiLabelTraining):
    images: Annotated[str, Input("pixels")]
    """The step that gives the pixels."""
    freeze_norm: bool = False
    """Keep the backbone in evaluation mode, so that its batch-norm statistics do not change."""
    head_rate: float = Field(1.0, gt=0)
    """A factor on the learning rate of the pooling and the head."""
    augment: Augment = Augment()
    """Random changes to the training images."""
    train: Training = Training(epochs=100, learning_rate=1e-3, schedule="plateau")
    """The settings of training: epochs, batch size, learning rate and so on."""

    def options(self, facts: Facts, targets: Sequence[Sequence[int]]) -> dict[str, Any]:
        return {
            "freeze_norm": self.freeze_norm,
            "head_rate": self.head_rate,
            "augment": self.augment,
            "loss": self.loss_function(facts, targets),
        }

    def sizes_passes(self, node: Node, sizes: Sizes) -> bool:
        return self.freeze_norm or not tagger_sizes(node, sizes)[0].has_batch_norm

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        model, weights = tagger_sizes(node, sizes)
        values = (model.kept / 3 if self.train.activation_checkpointing else model.kept) + 2 * model.largest
        values *= views_of(node, sizes)
        working = (
            memory.rows_in_a_pass(self.train, placement)
            * values
            * memory.value_bytes(self.precision, placement)
        )
        # A tagger's weights stay in fp32, whatever its activations are in.
        return memory.training(weights, working, 4, self.train, placement)


class TrainTagger(CnnTraining):
    """Fine-tunes an image backbone to score every concept, as in AUEB's CNN-FFNN."""

    kind = "train_tagger"

    backbone: Annotated[str, Model(kinds.BACKBONE)] = "efficientnet_b0.ra_in1k"
    """A timm model or a transformers vision encoder, as a name or a folder, or your own `module:Name`, which
    returns a torch module."""
    pretrained: bool = True
    """If false, the timm model starts from random weights, and nothing is downloaded."""
    size: int | None = Field(None, ge=32, le=2048)
    """The side that images are resized to for the backbone. By default, that of the decoded pixels."""
    without: Cui | None = None
    """Leave out the images that have this concept."""

    def model_names(self) -> dict[str, str]:
        return super().model_names() if self.pretrained and not self._own_backbone() else {}

    def _own_backbone(self) -> str | None:
        return reference_of("backbones", self.backbone)

    def own_code(self) -> dict[str, str]:
        return super().own_code() | ({self.backbone: own} if (own := self._own_backbone()) else {})

    def identity(self) -> dict[str, Any]:
        return super().identity() | ({} if self.pretrained else {"backbone": self.backbone})

    def uses(self, label: Any) -> bool:
        return self.without not in label

    def network(self, node: Node, facts: Facts) -> "CnnTagger":
        from raycap.concepts.taggers.cnn import CnnTagger, load_backbone
        from raycap.concepts.taggers.own_parts import own_backbone

        own = self._own_backbone()
        backbone = own_backbone(own) if own else load_backbone(node.models.get("backbone", self.backbone))
        return CnnTagger(backbone, len(facts["vocabulary"]), self.size)

    def started(self, node: Node, facts: Facts, targets: Sequence[Sequence[int]]) -> "CnnTagger":
        from raycap.concepts.taggers.multilabel import start_from_frequencies

        model = self.network(node, facts)
        start_from_frequencies(model.head, targets)
        return model

    def objective(
        self, node: Node, facts: Facts, data: Labelled, targets: Sequence[Sequence[int]]
    ) -> "Objective":
        from raycap.concepts.taggers.cnn import TaggerObjective

        return TaggerObjective(self.started(node, facts, targets), **self.options(facts, targets))

    def model_faults(self, models: Mapping[str, Source]) -> list[str]:
        if self.pretrained or self._own_backbone():
            return super().model_faults(models)
        import timm

        return [] if timm.is_model(self.backbone) else [f"timm has no architecture named '{self.backbone}'."]


def tagger_sizes(node: Node, sizes: Sizes) -> tuple[shapes.Backbone, Weights]:
    first = next((each for each in reversed(node.lineage()) if isinstance(each.step, TrainTagger)), None)
    if first is None or (step := cast(TrainTagger, first.step)).backbone in step.own_code():
        raise Unknown
    source = sizes.model(first.name, "backbone") if step.pretrained else step.backbone
    side = step.size or decoder_of(node.input("images")).size
    model = backbone_of(source, side)
    total = model.weights + model.features + (model.features + 1) * sizes.concepts
    return model, Weights(total, total)
