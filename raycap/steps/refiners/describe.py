"""`describe`: an image-text model's caption, with no training and no draft.

This step, `synthesize` and `refine` take any transformers text or image-text model except the BLIP family. A
reasoning model's thoughts are dropped from the caption, but count toward `max_tokens`. If they use those
up, a model that raycap loads is asked again without thinking. To retry the failed images of a finished
endpoint step, lower `max_failures`.
"""

from typing import Annotated

from pydantic import Field

from raycap.chat.messages import Request
from raycap.corpus.images.views import views_in
from raycap.prompt_templates import fill
from raycap.refiners.prompts import DESCRIBE
from raycap.steps.core.contract import Input, Node
from raycap.steps.refiners.chat_replies import Asking, Question


class Describe(Asking):
    kind = "describe"

    images: Annotated[str, Input("pixels")]
    """The step that gives the pixels."""
    prompt: str = Field(DESCRIBE, min_length=1)
    """The request for a caption. {Name} stands for the study's text in that column, and {prior} for the
    patient's last earlier report."""

    def question(self, node: Node) -> Question:
        return lambda row: Request(fill(self.prompt, **row["text"]), views_in(row["images"]))
