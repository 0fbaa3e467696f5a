"""How well a caption matches its image, by an image-text model."""

from collections.abc import Sequence

import numpy as np

from raycap.matching.models import Matcher
from raycap.metrics.scorer import Scorer
from raycap.models.devices import Device
from raycap.models.towers import quicken

SCALE = 2.5
_IMAGES_ON_CPU = 8
_IMAGES_ON_GPU = 64


class Similarity(Scorer):
    """2.5 max(cos, 0), with no cap. It reads no reference."""

    both_empty = 0.0

    def __init__(self, matcher: Matcher, device: Device) -> None:
        self.matcher, self.device, self.size = device.serve(matcher), device, matcher.size
        quicken(self.matcher)

    def match(self, captions: Sequence[str], pixels: np.ndarray) -> np.ndarray:
        """An image that comes several times, as it does with several samples, is encoded once."""
        first: dict[bytes, int] = {}
        origins = [first.setdefault(image.tobytes(), row) for row, image in enumerate(pixels)]
        rows, image_of = np.unique(origins, return_inverse=True)
        size = _IMAGES_ON_CPU if self.device.where.type == "cpu" else _IMAGES_ON_GPU
        parts = (self.device.put(pixels[rows[at : at + size]]) for at in range(0, len(rows), size))
        images = np.concatenate([self.matcher.images(part).cpu().numpy() for part in parts])
        place = {text: index for index, text in enumerate(dict.fromkeys(captions))}
        texts = self.matcher.texts(list(place)).cpu().numpy()[[place[text] for text in captions]]
        return SCALE * np.maximum((images[image_of] * texts).sum(1, dtype=float), 0)[None]
