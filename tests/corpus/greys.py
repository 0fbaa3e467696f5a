"""An embedding that needs no model."""

from raycap.steps.core import Pixels, RowStep


class Greys(RowStep):
    yields = "embeddings"

    images: Pixels

    def compute(self, batch):
        return batch["images"][..., 0].reshape(len(batch.ids), -1).astype("float32") - 128
