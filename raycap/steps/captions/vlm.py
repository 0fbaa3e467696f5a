"""`vlm`: a vision-language model from transformers, as the model that a job starts from."""

from collections.abc import Mapping
from typing import Annotated

from raycap.captions.settings import Viewing
from raycap.models import kinds
from raycap.models.configs import transformers_config
from raycap.pretrained import Source
from raycap.steps.core.contract import Context, Facts, Model, Step


class Vlm(Step, Viewing):
    """A published vision-language model, to fine-tune or to caption with as it is.

    The model's own processor resizes what `decode` gives it, so a `size` above the model's own adds nothing.
    For Qwen-VL, the number of tokens grows with the square of that size. SmolVLM2 needs the extra `smolvlm2`.
    BLIP has no chat template, so its caption continues the prompt.

    A study's images stand in one prompt, in their order. With `own_shape`, an image's own black borders are
    cut off too, and its stored tokens still take the room of a square.
    """

    kind = "vlm"
    yields = "vlm"

    model: Annotated[str, Model(kinds.ANY)] = "HuggingFaceTB/SmolVLM-256M-Instruct"
    """SmolVLM, Idefics2 or 3, Gemma 3, MedGemma, Qwen2-VL, 2.5-VL or 3-VL, LLaVA or BLIP: a hub name or a
    folder."""

    def fit(self, context: Context) -> Facts:
        from raycap.captions.vlm.loading import processor_for

        # It tells what is wrong with the processor or its template, before any tokens are computed.
        processor_for(source := context.node.models["model"], self)
        return {"model": source.name, "revision": source.revision}

    def model_faults(self, models: Mapping[str, Source]) -> list[str]:
        if (faults := super().model_faults(models)) or "model" not in models:
            return faults
        from raycap.captions.vlm.loading import unsupported

        reason = unsupported(transformers_config(models["model"]), self)
        return [f"{models['model'].name} {reason}."] if reason else []
