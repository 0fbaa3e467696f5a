"""`synthesize`: AUEB's Synthesizer, which with `tags` is the Multisynthesizer."""

import json
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from raycap.chat.messages import Request
from raycap.corpus.corpus import Corpus
from raycap.errors import InputError
from raycap.refiners.prompts import MULTISYNTHESIZE, SYNTHESIZE, WITH_NEIGHBOURS_IMAGES, listed
from raycap.retrieval.neighbours import neighbours_in
from raycap.steps.asking import Question, Row
from raycap.steps.base import Facts, Input, Node
from raycap.steps.context import Context
from raycap.steps.gallery import GALLERY, pixels_of
from raycap.steps.refine import WithReferences
from raycap.templates import fields_of, fill, template_of

_NAMES = "names.json"


class Synthesize(WithReferences):
    kind = "synthesize"

    images: Annotated[str | None, Input("pixels")] = None
    tags: Annotated[str | None, Input("concepts")] = None
    gallery: Annotated[str | None, Input(GALLERY)] = None
    neighbour_images: int = Field(1, ge=1, le=16)
    """How many of the nearest neighbours the gallery shows, after the image itself."""
    prompt: Annotated[str | None, template_of("draft", "references", "tags")] = Field(None, min_length=1)

    @model_validator(mode="after")
    def _inputs_agree(self) -> Self:
        if self.prompt and ("tags" in fields_of(self.prompt)) != (self.tags is not None):
            raise ValueError("`tags` and the prompt's field {tags} go together")
        if self.gallery and not self.images:
            raise ValueError("a gallery's images are shown after the image itself, so give `images` too")
        if self.neighbour_images > 1 and not self.gallery:
            raise ValueError("neighbour_images needs a `gallery`")
        return self

    def check(self, node: Node) -> None:
        super().check(node)
        if self.gallery:
            needed = node.input("neighbours").step.fit_splits()
            if not set(needed) <= set(node.input("gallery").step.fit_splits()):
                raise InputError(f"its neighbours need a gallery with `splits: [{', '.join(needed)}]`")

    @property
    def fits(self) -> bool:
        return self.tags is not None

    def also_reads(self, corpus: Corpus) -> Any:
        return corpus.names

    def fit(self, context: Context) -> Facts:
        """Keeps the concepts' names, since `predict` has no corpus."""
        if not (names := context.corpus.names):
            raise InputError(f"{context.corpus.address} has no cui_mapping.csv, so its tags have no names.")
        context.node.fit.write(_NAMES, json.dumps(names).encode())
        return {"concepts": len(names)}

    def question(self, node: Node) -> Question:
        names = json.loads(node.fit.read(_NAMES)) if self.tags else {}
        gallery = pixels_of(node.input("gallery")) if self.gallery else None

        def request(row: Row) -> Request:
            images = [row["images"]] if self.images else []
            for neighbour in neighbours_in(row["neighbours"][: self.neighbour_images]):
                # After a gap, the images would no longer line up with the numbered captions.
                if gallery is None or neighbour.id not in gallery.places:
                    break
                images.append(gallery.read([neighbour.id])[0])
            default = WITH_NEIGHBOURS_IMAGES * (len(images) > 1) + (
                MULTISYNTHESIZE if self.tags else SYNTHESIZE
            )
            tags = listed(names[cui] for cui in row.get("tags", ()) if cui in names)
            return Request(fill(self.prompt or default, **self.values(row), tags=tags), images)

        return request
