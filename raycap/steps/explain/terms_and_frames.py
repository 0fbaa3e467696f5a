"""Finds the terms to explain, and where each image lies in its decoded square, for both explaining steps."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from raycap.corpus.columnar.file_table import ImageFile
from raycap.corpus.corpus import Corpus, content_of
from raycap.corpus.images.basics import Unreadable
from raycap.errors import InputError
from raycap.explain.frames import frame_of, size_of
from raycap.explain.regions import WHOLE, Box
from raycap.explain.terms import SCISPACY, Term, TermFinder, scispacy_version
from raycap.files import locate
from raycap.steps.core.contract import Context, Facts, Input, Node, Product, by_image
from raycap.steps.core.row_mapping import InferenceStep
from raycap.steps.images.decode import Decode, decoder_of

NAMES = "names.json"

Frames = Callable[[str], Box]
"""Takes an image's ID."""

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
        if decoder_of(pixels).slots(corpus.splits[split]):
            raise InputError(
                f"it marks places in single images, and each row of '{pixels.name}' holds the several of a "
                "study or a volume. Leave this step out, and give single images to `raycap explain`."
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

    @by_image
    def apply(self, context: Context, splits: Sequence[str]) -> dict[str, Facts]:
        # One at a time, since an ID names a file only within its split.
        return {split: self.explain(context, split) for split in splits}

    def explain(self, context: Context, split: str) -> Facts:
        raise NotImplementedError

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


def frames_of(context: Context, pixels: Node, split: str) -> Frames:
    """A padded image's proportions are not stored, so the worker reads them from its file."""
    step = decoder_of(pixels)
    files = {} if step.shape == "stretch" else context.corpus.splits[split].files
    return partial(_frame, step, context.corpus.address, files)


def _frame(step: Decode, address: str, files: Mapping[str, ImageFile], key: str) -> Box:
    if step.shape == "stretch":
        return WHOLE
    try:
        return frame_of(size_of(content_of(locate(address)[0], files[key])), step.size, step.shape)
    except (Unreadable, OSError) as error:
        raise InputError(f"{files[key].path} was decoded, and cannot be read again: {error}") from error
