"""`decode`: image files to square uint8 arrays.

The named windows, as level and width, are `brain` 40 and 80, `subdural` 75 and 215, `stroke` 40 and 40,
`lung` -600 and 1500, `mediastinum` 50 and 350, `soft_tissue` 40 and 400, `liver` 30 and 150, and `bone` 400
and 1800. A DICOM file of plain 8-bit values holds no Hounsfield units, so no window applies to it.

If a split has one volume, all of its rows get room for `views` images, and a single image fills the first
place. Train, valid and dev count as one split for this. In Parquet, raycap looks for volumes only if the
first image is DICOM or NIfTI. If one turns up later, the job stops and asks for `views`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from pydantic import Field

from raycap.corpus.corpus import Corpus
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.decode import Fit, decode_plainly
from raycap.corpus.images.views import STUDY_VIEWS, Unit, decode_views
from raycap.corpus.images.windows import Windows
from raycap.corpus.volumes import unit_of
from raycap.engine.resources import Placement
from raycap.sizing import memory
from raycap.sizing.memory import Estimate, Memory
from raycap.sizing.sizes import Sizes
from raycap.steps.core.contract import Node
from raycap.steps.core.stage import Feed, Site, StagedStep
from raycap.steps.images.misplaced_views import MISPLACED_VIEWS
from raycap.steps.images.misread_files import MISREAD_FILES
from raycap.steps.images.negative_tiffs import NEGATIVE_TIFFS
from raycap.steps.images.wrong_verdicts import SEVERAL_PATIENTS, SHORT_OF_MEMORY


class Decode(StagedStep):
    kind = "decode"
    yields = "pixels"
    work = "tasks"
    corrections = (NEGATIVE_TIFFS, MISREAD_FILES, SHORT_OF_MEMORY, SEVERAL_PATIENTS, MISPLACED_VIEWS)

    size: int = Field(224, ge=16, le=2048)
    """The side of the square that each image becomes, in pixels."""
    shape: Fit = "stretch"
    """`stretch` fills the square. `pad` keeps the aspect ratio. `shrink` reduces only a side that is too
    long, and pads."""
    draft: bool = False
    """Decode a large JPEG at a reduced size, which is faster and gives slightly different pixels."""
    window: Windows | None = None
    """The window for CT and NIfTI files, in place of their own: a name such as `lung`, or a `level` and a
    `width`. A list of three gives the red, green and blue."""
    views: int | None = Field(None, ge=1, le=64)
    """The most images in one row: of a study, or slices of a volume. By default 4 for both."""

    def slots(self, unit: Unit) -> int | None:
        """The length of its rows' axis of images, or None where a row is one image and has no such axis."""
        slots = self.views or (1 if unit == "image" else STUDY_VIEWS)
        return None if slots == 1 and unit != "study" else slots

    def rows_also_read(self, node: Node, corpus: Corpus, split: str) -> Any:
        return {"slices": STUDY_VIEWS} if not self.views and unit_of(corpus, split) == "volume" else None

    def row(self, files: Sequence[Any], read: Callable[[Any], bytes], slots: int | None) -> np.ndarray:
        """The pixels of one ID, with one channel if they are grey. Raises `Unreadable`."""
        if slots:
            views = decode_views(files, read, slots, self.size, self.shape, self.draft, self.window)
            return views[..., :1] if (views[..., 1:] == views[..., :1]).all() else views
        if not files:
            raise Unreadable("no image file")
        return decode_plainly(read(files[0]), self.size, self.shape, self.draft, self.window, not self.views)

    def stage(self, site: Site) -> Feed:
        return Feed(self.row, self.slots, self.size, None if self.draft else self.shape)

    def estimate(self, node: Node, placement: Placement, sizes: Sizes) -> Estimate:
        image = 3 * self.size**2 * views_of(node, sizes)
        # A shard is held as an array, as its file's bytes, and as those with their checksum.
        return Estimate(
            Memory(guessed=0.2 * memory.GB + 3 * sizes.shard_size * image),
            disk=sizes.images[node.name] * image,
        )


def decoder_of(pixels: Node) -> Decode:
    """The step that gave these pixels their size and shape, which a step that changes them must keep."""
    return next(each.step for each in reversed(pixels.lineage()) if isinstance(each.step, Decode))


def views_of(node: Node, sizes: Sizes) -> int:
    """The most images in one of its rows."""
    return max(decoder_of(node).slots(unit_of(sizes.corpus, name)) or 1 for name in sizes.corpus.splits)
