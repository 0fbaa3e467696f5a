"""Describes each image's texture, by which a run flags those that are unlike its training images."""

from typing import Annotated

from raycap.novelty.textures import textures_of
from raycap.steps.core.contract import Input
from raycap.steps.core.stage import Site, Stage, StagedStep


class Textures(StagedStep):
    """raycap adds it to a job. No job file names it."""

    kind = "textures"
    yields = "textures"
    work = "tasks"
    rides = True

    images: Annotated[str, Input("pixels")]

    def stage(self, site: Site) -> Stage:
        inputs = [site.node.input("images")]
        return Stage(
            inputs, lambda: lambda ids, pixels: textures_of(pixels), takes_tensors=True, threaded=True
        )
