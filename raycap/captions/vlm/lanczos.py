"""Keeps an image processor's Lanczos filter where torchvision has none, as on a GPU.

transformers would take the bicubic filter there, and so show the model another picture than on a CPU.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from PIL.Image import Resampling
from torch import Tensor
from transformers.utils import is_torchvision_greater_or_equal

from raycap.models.resizing import lanczos


def keep_lanczos(image_processor: Any) -> None:
    """For a processor that is not saved afterwards."""
    if getattr(image_processor, "resample", None) == Resampling.LANCZOS:
        image_processor.resize = partial(_resized, image_processor.resize)


def has_lanczos(images: Tensor) -> bool:
    return images.is_cpu and is_torchvision_greater_or_equal("0.27")


def _resized(own: Callable[..., Any], image: Any, size: Any, resample: Any = None, **more: Any) -> Any:
    if not isinstance(image, Tensor) or resample != Resampling.LANCZOS or has_lanczos(image):
        return own(image, size, resample=resample, **more)
    # The processor has its own rules for the new size, and one channel of one image is enough to learn it.
    sample = image[:1, :1] if image.ndim == 4 else image[:1]
    height, width = own(sample, size, resample=Resampling.NEAREST, **more).shape[-2:]
    return lanczos(image, height, width)
