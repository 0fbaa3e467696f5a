"""`thumbnail`: a grey picture of 32 by 32 pixels, by which `raycap duplicates` finds an image's copies."""

from typing import Annotated

from raycap.engine.resources import Placement
from raycap.retrieval.thumbnails import SIDE, thumbnails_of
from raycap.sizing.memory import Estimate
from raycap.sizing.sizes import Sizes
from raycap.steps.core.contract import Input, Node
from raycap.steps.core.stage import Site, Stage, StagedStep


class Thumbnail(StagedStep):
    kind = "thumbnail"
    yields = "thumbnails"
    work = "tasks"
    follows = True

    images: Annotated[str, Input("pixels")]
    """The step that gives the pixels."""

    def stage(self, site: Site) -> Stage:
        return Stage([site.node.input("images")], lambda: lambda ids, pixels: thumbnails_of(pixels))

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        return Estimate(disk=SIDE**2 * sizes.images[node.name])
