"""Stored pixels, as chat models take them."""

from base64 import b64encode
from io import BytesIO

import numpy as np
from PIL import Image


def picture(pixels: np.ndarray, longest: int | None) -> Image.Image:
    image = Image.fromarray(pixels)
    if longest:
        image.thumbnail((longest, longest))
    return image


def data_url(image: Image.Image) -> str:
    content = BytesIO()
    image.save(content, "PNG")
    return f"data:image/png;base64,{b64encode(content.getvalue()).decode()}"
