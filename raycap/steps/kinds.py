"""Every kind of step that a job file can use."""

from raycap.steps.base import Step
from raycap.steps.blend import Blend
from raycap.steps.caption import Caption
from raycap.steps.concept_vectors import ConceptVectors
from raycap.steps.decode import Decode
from raycap.steps.embed import Embed
from raycap.steps.expected_f1 import ExpectedF1
from raycap.steps.import_scores import ImportScores
from raycap.steps.instructblip import AssembleInstructBlip, InstructBlip, TinyInstructBlip
from raycap.steps.knn import Knn
from raycap.steps.sequence_tagger import TagSequence, TrainSequenceTagger
from raycap.steps.specialise import AlternateTagger, GrowTagger
from raycap.steps.split import Split
from raycap.steps.tag import Tag
from raycap.steps.threshold import Threshold
from raycap.steps.train_captioner import TrainCaptioner
from raycap.steps.train_probe import TrainProbe
from raycap.steps.train_tagger import TrainTagger
from raycap.steps.vision_tokens import VisionTokens
from raycap.steps.vote import Vote

_STEPS: tuple[type[Step], ...] = (
    Decode,
    Split,
    Embed,
    TrainTagger,
    GrowTagger,
    AlternateTagger,
    TrainProbe,
    Tag,
    Knn,
    ImportScores,
    Blend,
    Threshold,
    ExpectedF1,
    Vote,
    ConceptVectors,
    TrainSequenceTagger,
    TagSequence,
    InstructBlip,
    AssembleInstructBlip,
    TinyInstructBlip,
    VisionTokens,
    TrainCaptioner,
    Caption,
)
KINDS = {step.kind: step for step in _STEPS}
