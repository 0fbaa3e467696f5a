"""`refine`: DS4DH's refinement, in which a language model edits a draft by retrieved references.

An image with no neighbours keeps its draft.
"""

from typing import Annotated

from pydantic import Field

from raycap.chat.messages import Request
from raycap.prompt_templates import fill
from raycap.refiners.prompts import REFINE, numbered, one_line
from raycap.retrieval.neighbours import neighbours_in
from raycap.steps.core.contract import Input, Node
from raycap.steps.refiners.chat_replies import Asking, Question, Row


class WithReferences(Asking):
    drafts: Annotated[str, Input("captions")]
    """The step whose captions are to be improved."""
    neighbours: Annotated[str, Input("neighbours")]
    """A retrieval step, whose captions the model is shown as references."""
    reference_words: int = Field(100, ge=1)
    """Each neighbour's caption is cut to this many words."""

    def values(self, row: Row) -> dict[str, str]:
        captions = [neighbour.caption for neighbour in neighbours_in(row["neighbours"])]
        return {
            **row["text"],
            "draft": one_line("".join(row["drafts"][:1])),
            "references": numbered(captions, self.reference_words),
        }


class Refine(WithReferences):
    kind = "refine"
    own_fields = ("draft", "references")

    prompt: str = Field(REFINE, min_length=1)
    """The request for an edited caption. It may hold {draft}, {references}, {prior} and any column."""
    max_tokens: int = Field(160, ge=1, le=1024)
    """The most tokens in a reply."""

    def question(self, node: Node) -> Question:
        return lambda row: Request(fill(self.prompt, **self.values(row))) if row["neighbours"] else None
