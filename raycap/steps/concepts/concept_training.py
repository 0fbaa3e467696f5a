"""Trains a concept model. The steps that train taggers and probes are built on it."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import Field

from raycap.concepts.matrices import counts_of, indices_of, vocabulary_of
from raycap.concepts.settings import Focus
from raycap.corpus.tables.labels import Task
from raycap.errors import InputError, suggest
from raycap.plugins.names import reference_of, registered
from raycap.steps.core.contract import Context, Facts, Node, Product
from raycap.steps.core.corrections import Correction, Stored
from raycap.steps.core.stored_runs import placed_on
from raycap.steps.core.training import Encode, Labelled, TrainingStep, load_weights, train
from raycap.store.checksums import header_of, header_size
from raycap.training.settings import WEIGHTS

if TYPE_CHECKING:
    from raycap.concepts.taggers.multilabel import Loss
    from raycap.models.devices import Device
    from raycap.training.objective import Objective

_ENOUGH_FOR_BATCH_NORM = 16
_LOSSES = ("bce", "focal", "asymmetric")


def _starved_batch_norm(stored: Stored) -> bool:
    step, count = stored.node.step, placed_on(stored).partition(" x ")[0]
    workers = int(count) if count.isdigit() else 1
    has_few = workers > 1 and step.train.batch_size < _ENOUGH_FOR_BATCH_NORM * workers
    if has_few and not getattr(step, "freeze_norm", False):
        # Damaged weights are trained again anyway.
        with suppress(FileNotFoundError, ValueError):
            header = stored.result.read(WEIGHTS, 0, header_size(stored.result.read(WEIGHTS, 0, 8)))
            return any(name.endswith(".running_var") for name in header_of(header))
    return False


class ConceptTraining(TrainingStep):
    learns: ClassVar[Task] = "concepts"
    yields: ClassVar[Product] = "tagger"
    corrections = (
        Correction(
            "starved-batch-norm",
            "fit",
            "an earlier raycap showed batch norm only each worker's few images",
            _starved_batch_norm,
        ),
    )
    rows_field: ClassVar[str] = "images"
    """The input whose rows the model reads."""

    min_count: int = Field(1, ge=1)
    """A concept is learnt only if at least this many training images have it."""

    def network(self, node: Node, facts: Facts) -> Any:
        """The untrained model, for the facts that `describe` gave."""
        raise NotImplementedError

    def objective(
        self, node: Node, facts: Facts, data: Labelled, targets: Sequence[Sequence[int]]
    ) -> "Objective":
        raise NotImplementedError

    def describe(self, node: Node, data: Labelled) -> Facts:
        """What the model's shape depends on."""
        vocabulary = vocabulary_of(data.labels.values(), self.min_count)
        if not vocabulary:
            raise InputError(f"No concept occurs in {self.min_count} or more training images.")
        return {"vocabulary": vocabulary}

    def fit(self, context: Context) -> Facts:
        data = self.labelled(context, context.node.input(self.rows_field))
        facts = self.describe(context.node, data[0])
        return train(context, self, partial(self._build, context.node, facts, data[0]), data) | facts

    def _build(
        self, node: Node, facts: Facts, data: Labelled, device: "Device"
    ) -> tuple["Objective", Encode]:
        encode = partial(indices_of, vocabulary=facts["vocabulary"])
        return self.objective(node, facts, data, encode(data.labels.values())), encode

    def trained(self, node: Node) -> Any:
        model = self.network(node, node.fit.facts)
        load_weights(model, node.fit)
        return model


class MultiLabelTraining(ConceptTraining):
    """Trains a model that gives a logit for each concept."""

    loss: str = "bce"
    """`bce` is binary cross-entropy. `focal` and `asymmetric` weigh down the concepts that are easy to get
    right. `module:Name` is a function of your own, of the logits and the gold."""
    focus: Focus = Focus()
    """The exponents and margin of `focal` and `asymmetric`."""
    positive_weight: float = Field(1.0, ge=1)
    """A concept that an image has weighs the training images without it over those with it, up to this."""

    def check(self, node: Node) -> None:
        super().check(node)
        if self._own_loss() and self.positive_weight > 1:
            raise InputError("positive_weight is for raycap's losses. Weigh the concepts within your own")
        if self.loss not in _LOSSES and not self._own_loss():
            known = [*_LOSSES, *registered("losses")]
            raise InputError(
                f"there is no loss '{self.loss}'. {suggest(self.loss, known)} Yours is module:Name"
            )

    def _own_loss(self) -> str | None:
        # An installed plug-in's loss keeps its name, even where raycap has one that is called the same.
        return None if self.loss == "bce" else reference_of("losses", self.loss)

    def training_code(self) -> dict[str, str]:
        return super().training_code() | ({self.loss: own} if (own := self._own_loss()) else {})

    def loss_function(self, facts: Facts, targets: Sequence[Sequence[int]]) -> "Loss | None":
        from raycap.concepts.taggers.losses import FocusedLoss, balancing_weights
        from raycap.concepts.taggers.own_parts import OwnLoss

        if own := self._own_loss():
            return OwnLoss(own)
        if self.loss == "bce" and self.positive_weight == 1:
            return None
        counts, known = counts_of(targets, len(facts["vocabulary"]))
        shape = {
            "bce": (0.0, 0.0, 0.0),
            "focal": (self.focus.focal, self.focus.focal, 0.0),
            "asymmetric": (self.focus.present, self.focus.absent, self.focus.margin),
        }[self.loss]
        return FocusedLoss(*shape, balancing_weights(counts, known, self.positive_weight))
