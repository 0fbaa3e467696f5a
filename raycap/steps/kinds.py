"""Every kind of step that a job file can use."""

from raycap.steps.base import Step
from raycap.steps.caption import Caption
from raycap.steps.decode import Decode
from raycap.steps.embed import Embed
from raycap.steps.instructblip import AssembleInstructBlip, InstructBlip, TinyInstructBlip
from raycap.steps.tag import Tag
from raycap.steps.threshold import Threshold
from raycap.steps.train_captioner import TrainCaptioner
from raycap.steps.train_tagger import TrainTagger
from raycap.steps.vision_tokens import VisionTokens

_STEPS: tuple[type[Step], ...] = (
    Decode,
    Embed,
    TrainTagger,
    Tag,
    Threshold,
    InstructBlip,
    AssembleInstructBlip,
    TinyInstructBlip,
    VisionTokens,
    TrainCaptioner,
    Caption,
)
KINDS = {step.kind: step for step in _STEPS}
