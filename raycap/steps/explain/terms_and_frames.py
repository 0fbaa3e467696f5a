"""Finds the terms to explain, and where each image lies in its decoded square, for both explaining steps."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from raycap.corpus.corpus import Corpus
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.volumes import unit_of
from raycap.errors import InputError
from raycap.explain.frames import frame_of, size_of
from raycap.explain.regions import WHOLE, Box
from raycap.explain.terms import SCISPACY, Term, TermFinder, scispacy_version
from raycap.steps.core.contract import Context, Facts, Input, Node, Product
from raycap.steps.core.inference import InferenceStep
from raycap.steps.images.decode import decoder_of

NAMES = "names.json"

Batch = dict[str, Any]
"""A batch's values in each input, by the input's field."""


class Explaining(InferenceStep):
    yields: ClassVar[Product] = "explanations"
    splits: ClassVar[tuple[str, ...] | None] = ("test",)

    images: Annotated[str, Input("pixels")]
    """The step that gives the pixels."""
    captions: Annotated[str | None, Input("captions")] = None
    """The step whose captions hold the terms to explain."""
    concepts: Annotated[str | None, Input("concepts")] = None
    """A step whose predicted concepts are explained too, whether or not the caption names them."""
    terms: Literal["auto", "scispacy", "names"] = "auto"
    """How terms are found in a caption: by scispaCy, or by the concepts' `names`. `auto` takes scispaCy if it
    is installed."""
    max_terms: int = Field(8, ge=1, le=100)
    """The most terms to explain in one image."""

    def check(self, node: Node) -> None:
        super().check(node)
        if self.captions is None and self.concepts is None:
            raise InputError("give `captions`, `concepts` or both: they hold the terms to explain")

    def also_reads(self, corpus: Corpus) -> Any:
        return {"names": corpus.names, "scispacy": self._scispacy()}

    def rows_also_read(self, node: Node, corpus: Corpus, split: str) -> Any:
        pixels = node.input("images")
        if decoder_of(pixels).slots(unit_of(corpus, split)):
            raise InputError(
                f"it marks places in single images, and each row of '{pixels.name}' holds the several of a "
                "study or a volume. Leave this step out, and give single images to `raycap explain`. "
                "For volumes, `views: 1` in that step takes the middle slice alone."
            )
        return super().rows_also_read(node, corpus, split)

    def _scispacy(self) -> str | None:
        version = None if self.terms == "names" else scispacy_version()
        if self.terms == "scispacy" and version is None:
            raise InputError(f"`terms: scispacy` needs scispaCy and its model {SCISPACY}.")
        return version

    def fit(self, context: Context) -> Facts:
        """Keeps the names, because new images come without them."""
        names, scispacy = context.corpus.names, self._scispacy()
        if not names and not scispacy:
            context.progress.say(
                f"Warning: {context.node.name}: there is no cui_mapping.csv and no scispaCy, so concepts "
                "are shown as CUIs, and the only terms found in captions are modalities."
            )
        context.node.fit.write(NAMES, json.dumps(names).encode())
        return {"scispacy": scispacy}

    @property
    def streams(self) -> bool:
        return False  # Its pictures are drawn on the stored pixels.

    def text_inputs(self, node: Node) -> dict[str, Node]:
        return {name: node.input(name) for name in ("captions", "concepts") if name in node.inputs}

    def term_reader(self, node: Node) -> Callable[[Batch], tuple[list[str], list[list[Term]]]]:
        """Call it on the worker. The result gives a batch's captions, and each image's terms."""
        find = TermFinder(json.loads(node.fit.read(NAMES)), bool(node.fit.facts["scispacy"]))

        def read(batch: Batch) -> tuple[list[str], list[list[Term]]]:
            none: list[list[str]] = [[] for _ in next(iter(batch.values()))]
            captions = [" ".join("".join(row[:1]).split()) for row in batch.get("captions", none)]
            pairs = zip(captions, batch.get("concepts", none), strict=True)
            return captions, [find(caption, cuis)[: self.max_terms] for caption, cuis in pairs]

        return read


def frames_of(pixels: Node, ids: Sequence[str], contents: Sequence[Callable[[], bytes]]) -> list[Box]:
    """A padded image's proportions are not stored, so the worker reads them from its file."""
    step, frames = decoder_of(pixels), []
    for key, content in zip(ids, contents, strict=True):
        try:
            frames.append(
                WHOLE if step.shape == "stretch" else frame_of(size_of(content()), step.size, step.shape)
            )
        except (Unreadable, OSError) as error:
            raise InputError(f"The image {key} was decoded, and cannot be read again: {error}") from error
    return frames
