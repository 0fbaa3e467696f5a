"""`describe`: an image-text model's caption, with no training and no draft."""

from typing import Annotated

from pydantic import Field

from raycap.chat.messages import Request
from raycap.refiners.prompts import DESCRIBE
from raycap.steps.asking import Asking, Question
from raycap.steps.base import Input, Node
from raycap.templates import fill, template_of


class Describe(Asking):
    kind = "describe"

    images: Annotated[str, Input("pixels")]
    prompt: Annotated[str, template_of()] = Field(DESCRIBE, min_length=1)

    def question(self, node: Node) -> Question:
        return lambda row: Request(fill(self.prompt), [row["images"]])
