"""`train_sequence_tagger` and `tag_sequence`: DS4DH's image-to-sequence tagger."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Annotated, cast

import numpy as np
from pydantic import Field

from raycap.concepts.settings import Augment, SequenceLoss, SequenceShape
from raycap.engine.resources import Placement
from raycap.errors import InputError
from raycap.models import kinds
from raycap.steps.concepts.concept_training import ConceptTraining
from raycap.steps.concepts.concept_vectors import vectors_of
from raycap.steps.core.contract import Facts, Input, Model, Node
from raycap.steps.core.inference import InferenceStep, worker_device
from raycap.steps.core.stage import Compute, Site, Stage
from raycap.steps.core.training import Labelled
from raycap.training.settings import Training

if TYPE_CHECKING:
    from raycap.concepts.taggers.sequence import SequenceTagger
    from raycap.training.objective import Objective


class TrainSequenceTagger(ConceptTraining):
    """Trains DS4DH's tagger, which writes an image's concepts one after another.

    The paper's image encoder is tiny and starts at random, so it needs tens of thousands of images. With
    fewer, give it a pretrained `backbone`. To a decoder that has trained too little, the empty list is the
    likeliest one, which `min_concepts: 1` on `tag_sequence` rules out.
    """

    kind = "train_sequence_tagger"
    yields = "sequence_tagger"

    images: Annotated[str, Input("pixels")]
    """The step that gives the pixels."""
    vectors: Annotated[str | None, Input("vectors")] = None
    """A `concept_vectors` step, whose vectors the decoder's table of concepts starts from."""
    backbone: Annotated[str | None, Model(kinds.BACKBONE)] = None
    """A pretrained timm or transformers encoder, in place of the paper's small random one."""
    backbone_rate: float = Field(0.1, gt=0)
    """A factor on that encoder's learning rate."""
    decoder: SequenceShape = SequenceShape()
    """The size of the transformer decoder."""
    loss: SequenceLoss = SequenceLoss()
    """Changes to plain cross-entropy."""
    augment: Augment = Augment()
    """Random changes to the training images."""
    train: Training = Training(epochs=100, batch_size=64, learning_rate=3e-3, weight_decay=1e-5, patience=10)
    """The settings of training: epochs, batch size, learning rate and so on."""

    def network(self, node: Node, facts: Facts) -> "SequenceTagger":
        from raycap.concepts.taggers.cnn import load_backbone
        from raycap.concepts.taggers.sequence import SequenceTagger

        backbone = load_backbone(node.models["backbone"]) if self.backbone else None
        return SequenceTagger(len(facts["vocabulary"]), self.decoder, backbone)

    def objective(
        self, node: Node, facts: Facts, data: Labelled, targets: Sequence[Sequence[int]]
    ) -> "Objective":
        from raycap.concepts.taggers.sequence_loss import SequenceObjective

        model = self.network(node, facts)
        if self.vectors:
            vectors = vectors_of(node.input("vectors"))
            known = {index: vectors[cui] for index, cui in enumerate(facts["vocabulary"]) if cui in vectors}
            if not known:
                raise InputError(f"'{self.vectors}' has a vector for none of the training concepts.")
            model.start_from_vectors(known, self.train.seed)
        return SequenceObjective(model, self.loss, self.augment, self.backbone_rate)


class TagSequence(InferenceStep):
    """Predicts each image's concepts with a trained sequence tagger."""

    kind = "tag_sequence"
    yields = "concepts"

    model: Annotated[str, Input("sequence_tagger")]
    """The step that trained the sequence tagger."""
    images: Annotated[str, Input("pixels")]
    """The step that gives the pixels."""
    beams: int = Field(3, ge=1, le=64)
    """How many beams the search keeps. 1 is greedy decoding."""
    min_concepts: int = Field(0, ge=0)
    """The fewest concepts to write for an image."""

    def stage(self, site: Site) -> Stage:
        load = partial(self._load, site.node.input("model"), site.placement)
        return Stage([site.node.input("images")], load, self.batch(site.placement, 32), takes_tensors=True)

    def _load(self, node: Node, placement: Placement) -> Compute:
        from raycap.concepts.taggers.sequence import write_concepts

        device, vocabulary = worker_device(placement, self.precision), node.fit.facts["vocabulary"]
        model = device.serve(cast(TrainSequenceTagger, node.step).trained(node))

        def compute(ids: list[str], pixels: np.ndarray) -> list[list[str]]:
            rows = write_concepts(model, device.put(pixels), self.beams, self.min_concepts)
            return [[vocabulary[concept] for concept in row] for row in rows]

        return compute
