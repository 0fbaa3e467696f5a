"""Asks a chat model about each image, and stores its replies as captions."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from raycap.chat.messages import EMPTY, Chat, Failure, Request, reworded
from raycap.chat.settings import beyond_endpoints
from raycap.decoding.settings import Decoding, key_of
from raycap.engine.resources import Placement
from raycap.prompt_templates import as_values, fields_of
from raycap.refiners.prompts import caption_in
from raycap.settings import Unhashed
from raycap.sizing import memory
from raycap.sizing.encoders import writer_of
from raycap.sizing.memory import Estimate
from raycap.sizing.sizes import Sizes
from raycap.steps.captions.guided_decoding import Guided
from raycap.steps.captions.stored_thoughts import THOUGHTS_IN_REPLIES
from raycap.steps.core.contract import Node, Product
from raycap.steps.core.stage import Compute, Outcome, Site, Stage
from raycap.steps.refiners.chat_backend import Chatting

_CHAT_PROMPT = 512
"""Tokens, for a prompt with its images. It depends on the model's processor, which is not loaded."""

Row = dict[str, Any]
"""One image's value in each input, by the input's field, and under `text` the values of its placeholders."""

Question = Callable[[Row], Request | None]
"""None keeps the image's draft, without asking."""


class Replying(Chatting, Decoding):
    """A step that decodes a chat model's replies, some of which may fail."""

    beams: int = Field(1, ge=1, le=64)
    """How many beams the search keeps. 1 is greedy decoding."""
    max_failures: Annotated[float, Unhashed()] = Field(0.05, ge=0, le=1)
    """The share of a split's requests that may fail before the step stops."""

    @model_validator(mode="after")
    def _within_the_protocol(self) -> Self:
        if self.endpoint and getattr(self, "dmmcs", None):
            raise ValueError("dmmcs needs a model that raycap loads, not an endpoint")
        if self.endpoint and (names := beyond_endpoints(self)):
            raise ValueError(
                f"an endpoint takes no {names[0]}. Put your server's own options in endpoint.extra"
            )
        return self

    def identity(self) -> dict[str, Any]:
        # Replies are stored, so a new result is cheap, and a lower share asks again for the rows that failed.
        return super().identity() | ({"max_failures": self.max_failures} if self.endpoint else {})

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        model, size = writer_of(sizes.model(node.name)), memory.value_bytes(self.precision, placement)
        row = memory.writing(model.stack, _CHAT_PROMPT, self.max_tokens, self.sequences, size)
        rows = min(self.batch(placement, 4).first, sizes.shard_size)
        return memory.inference(
            replace(model.weights, trained=0),
            rows * row,
            size,
            placement,
            memory.held_as(self.quantize, self.precision),
        )


class Asking(Replying, Guided):
    yields: ClassVar[Product] = "captions"
    corrections = (THOUGHTS_IN_REPLIES,)

    own_fields: ClassVar[tuple[str, ...]] = ()
    """The placeholders that the step fills itself. Each image's own text fills any other."""

    def text_fields(self, node: Node) -> tuple[str, ...]:
        return tuple(sorted(fields_of(getattr(self, "prompt", None) or "").difference(self.own_fields)))

    def question(self, node: Node) -> Question:
        """Runs once on each worker."""
        raise NotImplementedError

    def stage(self, site: Site) -> Stage:
        node = site.node
        fields = [name for name in ("drafts", "neighbours", "tags", "images") if name in node.inputs]
        inputs = [*map(node.input, fields), *self.guidance_inputs(node)]
        load = partial(self._load, node, fields, self.chat(site))
        batch, text = self.batch(site.placement, 4), self.text_fields(node)
        return Stage(inputs, load, batch, reads_text=text, max_failures=self.max_failures)

    def _load(self, node: Node, fields: Sequence[str], connect: Callable[[], Chat]) -> Compute:
        chat, question = connect(), self.question(node)
        guide, reads_text = self.guide(node, chat.tokenizer), bool(self.text_fields(node))

        def attempt(ids: list[str], *values: Any) -> list[Outcome]:
            rows = [dict(zip(fields, row, strict=True)) for row in zip(*values[: len(fields)], strict=True)]
            guiding = [*values[len(fields) :]]
            texts: list[dict[str, str]] = guiding.pop() if reads_text else [{}] * len(ids)
            for row, text in zip(rows, texts, strict=True):
                row["text"] = as_values(text)
            requests = {place: request for place, row in enumerate(rows) if (request := question(row))}
            asked = list(requests)

            def guide_for(places: Sequence[int]) -> Any:
                return guide(*([tags[asked[place]] for place in places] for tags in guiding))

            keys = [key_of(ids[place]) for place in asked]
            outcomes = [Outcome(row.get("drafts", []), tried=False) for row in rows]
            for place, reply in zip(
                asked, chat.ask([*requests.values()], self, keys, guide_for), strict=True
            ):
                if isinstance(reply, Failure):
                    outcomes[place] = Outcome(outcomes[place].row, reply.reason)
                elif captions := [reworded(text, caption) for text in reply if (caption := caption_in(text))]:
                    outcomes[place] = Outcome(captions)
                else:
                    outcomes[place] = Outcome(outcomes[place].row, EMPTY.reason)
            return outcomes

        return attempt
