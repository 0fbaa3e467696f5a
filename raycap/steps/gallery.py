"""`gallery`: names the stored pixels of the images that can be neighbours, so that a model can see them."""

from typing import Annotated, Literal, cast

from pydantic import Field

from raycap.steps.base import Facts, Input, Node, Product, Step
from raycap.steps.context import Context
from raycap.store.shards import RowReader, Shard

GALLERY = cast(Product, "gallery")


class Gallery(Step):
    """A step of its own, because a `fit` on the training split makes every input compute that split."""

    kind = "gallery"
    yields = GALLERY

    images: Annotated[str, Input("pixels")]
    splits: list[Literal["train", "valid", "dev"]] = Field(["train"], min_length=1)

    def fit_splits(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.splits))

    def fit(self, context: Context) -> Facts:
        shards = [
            shard for split in self.fit_splits() for shard in context.node.input("images").shards(split)
        ]
        return {"shards": [(shard.folder.name, shard.number) for shard in shards]}


def pixels_of(gallery: Node) -> RowReader:
    fit = gallery.fit
    return RowReader([Shard(fit.parent / name, number, False) for name, number in fit.facts["shards"]])
