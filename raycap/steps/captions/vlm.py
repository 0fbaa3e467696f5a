"""`vlm`: a vision-language model from transformers, as the model that a job starts from."""

from typing import Annotated

from raycap.captions.settings import Viewing
from raycap.steps.core.contract import Context, Facts, Model, Step


class Vlm(Step, Viewing):
    """A published vision-language model, to fine-tune or to caption with as it is."""

    kind = "vlm"
    yields = "vlm"

    model: Annotated[str, Model()] = "HuggingFaceTB/SmolVLM-256M-Instruct"
    """SmolVLM, Idefics2 or 3, Gemma 3, MedGemma, Qwen2-VL, 2.5-VL or 3-VL, LLaVA or BLIP: a hub name or a
    folder."""

    def fit(self, context: Context) -> Facts:
        source = context.node.models["model"]
        return {"model": source.name, "revision": source.revision}
