"""Adds DMMCS guidance to a step that decodes text."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from raycap.captions.dmmcs.statistics import Statistics
from raycap.decoding.settings import Decoding
from raycap.engine.kept_models import kept
from raycap.errors import InputError
from raycap.settings import Settings, Unhashed
from raycap.steps.captions.dmmcs_statistics import STATISTICS
from raycap.steps.core.contract import Input, Node, Step

if TYPE_CHECKING:
    from raycap.decoding.beam import Guide


class Guidance(Settings):
    statistics: Annotated[str, Unhashed()]
    """The `dmmcs_statistics` step."""
    tags: Annotated[str, Unhashed()]
    """The step that gives each image's concepts."""
    alpha: float = Field(0.1, ge=0, lt=1)
    """The weight of the concepts against the language model's score. 0 is plain beam search."""


class Guided(Step, Decoding):
    decodes_text: ClassVar[bool] = True

    dmmcs: Guidance | None = None
    """Steers beam search toward the words that each image's concepts call for."""

    def links(self) -> Iterator[tuple[str, Input, str | list[str]]]:
        yield from super().links()
        if self.dmmcs:
            yield "dmmcs.statistics", Input("statistics"), self.dmmcs.statistics
            yield "dmmcs.tags", Input("concepts"), self.dmmcs.tags

    def check(self, node: Node) -> None:
        super().check(node)
        if self.dmmcs and (self.sample or self.groups > 1):
            raise InputError("dmmcs guides a plain beam search, and does not go with `sample` or `groups`")

    def guidance_inputs(self, node: Node) -> list[Node]:
        return node.inputs.get("dmmcs.tags", [])

    def guide(self, node: Node, tokenizer: Any) -> Callable[..., "Guide | None"]:
        """Call it on the worker. What it returns takes a batch's values of `guidance_inputs`."""
        if self.dmmcs is None or self.dmmcs.alpha == 0:
            return lambda *tags: None
        from raycap.captions.dmmcs.guide import Dmmcs

        stored, alpha = node.input("dmmcs.statistics").fit, self.dmmcs.alpha
        shared = kept(
            (stored.address, id(tokenizer)),
            lambda: Dmmcs(Statistics.from_bytes(stored.read(STATISTICS)), tokenizer),
        )
        return lambda tags: shared.guide(tags, alpha)
