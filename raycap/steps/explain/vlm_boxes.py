"""`explain_vlm`: AUEB's explanation, in which a vision-language model gives the boxes.

A reply is refused if it is not the JSON list that the prompt describes, names a term that was not asked for,
or has a box that is empty or outside the image. With several `candidates`, the first valid reply counts. An
image without one gets no boxes, and counts as a failure.
"""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from pydantic import Field

from raycap.chat.messages import Chat, Failure, Request
from raycap.decoding.settings import key_of
from raycap.explain.frames import unpadded
from raycap.explain.regions import stored
from raycap.explain.replies import PROMPT, BadReply, question, regions_from
from raycap.explain.terms import Term
from raycap.prompt_templates import template_of
from raycap.steps.core.contract import Node
from raycap.steps.core.stage import Compute, Outcome, Site, Stage
from raycap.steps.explain.terms_and_frames import Explaining, frames_of
from raycap.steps.refiners.chat_replies import Replying


class ExplainVlm(Explaining, Replying):
    kind = "explain_vlm"

    prompt: Annotated[str, template_of("caption", "terms", "scale")] = Field(PROMPT, min_length=1)
    """The request for boxes. It may hold {caption}, {terms} and {scale}."""
    scale: int = Field(1000, ge=1)
    """The coordinate of the image's right and bottom edges in a reply."""
    max_tokens: int = Field(512, ge=1, le=4096)
    """The most tokens in a reply."""

    def stage(self, site: Site) -> Stage:
        inputs = self.text_inputs(site.node) | {"images": site.node.input("images")}
        load, batch = (
            partial(self._load, site.node, list(inputs), self.chat(site)),
            self.batch(site.placement, 4),
        )
        return Stage(list(inputs.values()), load, batch, reads_files=True, max_failures=self.max_failures)

    def _load(self, node: Node, fields: list[str], connect: Callable[[], Chat]) -> Compute:
        chat, read = connect(), self.term_reader(node)

        def attempt(ids: list[str], *values: Any) -> list[Outcome]:
            batch = dict(zip(fields, values[:-1], strict=True))
            frames = frames_of(node.input("images"), ids, values[-1])
            captions, terms = read(batch)
            outcomes = [
                Outcome(stored(t.framed() for t in row if t.is_modality), tried=False) for row in terms
            ]
            wanted = ([term for term in row if not term.is_modality] for row in terms)
            asked = {row: own for row, own in enumerate(wanted) if own}
            requests = [
                Request(
                    question(self.prompt, captions[row], own, self.scale),
                    [unpadded(batch["images"][row], frames[row])],
                )
                for row, own in asked.items()
            ]
            replies = chat.ask(requests, self, [key_of(ids[row]) for row in asked])
            for (row, own), reply in zip(asked.items(), replies, strict=True):
                boxes, failure = ([], reply.reason) if isinstance(reply, Failure) else self._boxes(reply, own)
                outcomes[row] = Outcome(outcomes[row].row + boxes, failure)
            return outcomes

        return attempt

    def _boxes(self, candidates: list[str], terms: list[Term]) -> tuple[list[str], str | None]:
        """Those of the first sound candidate, or else none and what is wrong."""
        faults = []
        for candidate in candidates:
            try:
                return stored(regions_from(candidate, terms, self.scale)), None
            except BadReply as fault:
                faults.append(str(fault))
        return [], faults[0]
