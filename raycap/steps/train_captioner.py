"""`train_captioner`: fine-tunes InstructBLIP with cross-entropy."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from raycap.captions.settings import DEFAULT_PROMPT, Lora, Recipe
from raycap.steps.base import Facts, Input, Node
from raycap.steps.context import Context
from raycap.steps.training import Encode, TrainingStep, load_weights, train
from raycap.steps.vision_tokens import base_captioner, captioner_input
from raycap.training.settings import Training

if TYPE_CHECKING:
    from raycap.captions.captioner import Captioner
    from raycap.devices import Device
    from raycap.training.objective import Objective


class TrainCaptioner(TrainingStep):
    kind = "train_captioner"
    yields = "captioner"
    learns = "captions"

    features: Annotated[str, Input("tokens")]
    recipe: Recipe = "lora"
    lora: Lora = Lora()
    qformer_rate: float = Field(1.0, gt=0)
    """A factor on the Q-Former's learning rate. At a high rate, a new one can stop passing the image on."""
    prompt: str = Field(DEFAULT_PROMPT, min_length=1)
    max_tokens: int = Field(128, ge=1, le=1024)
    train: Training = Training(clip=1.0)

    def uses(self, label: str) -> bool:
        return bool(label.strip())

    def fit(self, context: Context) -> Facts:
        tokens = context.node.input("features")
        return train(
            context, self, partial(self._objective, tokens), self.labelled(context, captioner_input(tokens))
        )

    def _model(self, tokens: Node, device: "Device") -> "Captioner":
        from raycap.captions.recipes import apply_recipe

        model = base_captioner(tokens, device)
        apply_recipe(model, self.recipe, self.lora)
        return model

    def _objective(self, tokens: Node, device: "Device") -> tuple["Objective", Encode]:
        from raycap.captions.objective import CaptionObjective

        model = self._model(tokens, device)
        return CaptionObjective(model, self.prompt, self.qformer_rate), partial(
            model.text.targets, limit=self.max_tokens
        )

    def trained(self, node: Node, tokens: Node, device: "Device") -> "Captioner":
        from raycap.captions.recipes import merge_lora

        model = self._model(tokens, device)
        load_weights(model, node.fit)
        if self.recipe == "lora":
            merge_lora(model)
        return model
