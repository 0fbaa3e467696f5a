"""`synthesize`: AUEB's Synthesizer, which with `tags` is the Multisynthesizer.

A concept that has no name is left out of the prompt. Of a neighbour that is a study, the first image is
shown.
"""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raycap.chat.messages import Request
from raycap.corpus.corpus import Corpus
from raycap.corpus.images.views import views_in
from raycap.errors import InputError
from raycap.prompt_templates import fields_of, fill
from raycap.refiners.prompts import (
    MULTISYNTHESIZE,
    STUDY_WITH_NEIGHBOURS,
    SYNTHESIZE,
    WITH_NEIGHBOURS_IMAGES,
    listed,
)
from raycap.retrieval.neighbours import neighbours_in
from raycap.steps.core.contract import Context, Facts, Input, Node
from raycap.steps.refiners.chat_replies import Question, Row
from raycap.steps.refiners.refine import WithReferences
from raycap.store.shards import RowReader, Shard

_NAMES = "names.json"


class Synthesize(WithReferences):
    kind = "synthesize"
    own_fields = ("draft", "references", "tags")

    images: Annotated[str | None, Input("pixels")] = None
    """The step that gives the pixels to show. Leave it out for a text-only model."""
    tags: Annotated[str | None, Input("concepts")] = None
    """A step whose concepts are named in the prompt."""
    neighbour_images: int = Field(0, ge=0, le=16)
    """How many of the nearest neighbours are shown, after the image itself."""
    neighbour_splits: tuple[Literal["train", "valid", "dev"], ...] = Field(("train",), min_length=1)
    """The splits that hold the images of the neighbours that are shown."""
    prompt: str | None = Field(None, min_length=1)
    """The request for a caption. It may hold {draft}, {references}, {tags}, {prior} and any column."""

    @model_validator(mode="after")
    def _inputs_agree(self) -> Self:
        if self.prompt and ("tags" in fields_of(self.prompt)) != (self.tags is not None):
            raise ValueError("`tags` and the prompt's field {tags} go together")
        if self.neighbour_images and not self.images:
            raise ValueError("neighbours' images are shown after the image itself, so give `images` too")
        return self

    def check(self, node: Node) -> None:
        super().check(node)
        needed = node.input("neighbours").step.fit_splits()
        if self.neighbour_images and not set(needed) <= set(self.neighbour_splits):
            raise InputError(f"to show its neighbours it needs `neighbour_splits: [{', '.join(needed)}]`")

    @property
    def fits(self) -> bool:
        return bool(self.tags or self.neighbour_images)

    def fit_splits(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.neighbour_splits)) if self.neighbour_images else ()

    def fit_ignores(self) -> tuple[str, ...]:
        return tuple(name for name, _, _ in self.links() if name != "images")

    def also_reads(self, corpus: Corpus) -> Any:
        if self.tags and not corpus.names:
            raise InputError(f"{corpus.address} has no cui_mapping.csv, so its tags have no names.")
        return corpus.names if self.tags else None

    def fit(self, context: Context) -> Facts:
        """Keeps the concepts' names, and names the neighbours' stored pixels: `predict` has no corpus."""
        node = context.node
        if self.tags:
            node.fit.write(_NAMES, json.dumps(context.corpus.names).encode())
        shards = [shard for split in self.fit_splits() for shard in node.input("images").shards(split)]
        return {"shards": [(shard.folder.name, shard.number) for shard in shards]}

    def question(self, node: Node) -> Question:
        names = json.loads(node.fit.read(_NAMES)) if self.tags else {}
        named = node.fit.facts["shards"] if self.neighbour_images else []
        pixels = RowReader([Shard(node.fit.parent / name, number, False) for name, number in named])
        default = MULTISYNTHESIZE if self.tags else SYNTHESIZE

        def request(row: Row) -> Request:
            images = views_in(row["images"]) if self.images else []
            own = len(images)
            for neighbour in neighbours_in(row["neighbours"][: self.neighbour_images]):
                # After a gap, the images would no longer line up with the numbered captions.
                if neighbour.id not in pixels.places:
                    break
                images.append(views_in(pixels.read([neighbour.id])[0])[0])
            which = WITH_NEIGHBOURS_IMAGES if own == 1 else STUDY_WITH_NEIGHBOURS.format(own)
            prompt = self.prompt or which * (len(images) > own) + default
            tags = listed(names[cui] for cui in row.get("tags", ()) if cui in names)
            return Request(fill(prompt, **self.values(row), tags=tags), images)

        return request
