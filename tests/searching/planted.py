"""`python -m tests.searching.planted CORPUS` plants copies of a corpus's JPEG files, and looks for them."""

import random
import sys
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image

from raycap.corpus.images.decode import decode
from raycap.retrieval.thumbnails import thumbnails_of
from raycap.searching.copies import groups_of

FILTERS = (Image.BILINEAR, Image.BICUBIC, Image.LANCZOS, Image.NEAREST)


def copy_of(file, draw, resized, recompressed):
    image, copy = Image.open(file), BytesIO()
    if resized:
        scale = draw.uniform(0.35, 1.6)
        image = image.resize([round(side * scale) for side in image.size], draw.choice(FILTERS))
    if recompressed:
        image.save(copy, "JPEG", quality=draw.randint(20, 85))
    else:
        image.save(copy, "PNG")
    return copy.getvalue()


def look_for_copies(files, count):
    """How many of the copies are grouped with their originals, and the groups that mix several originals."""
    draw = random.Random(31)
    copied = draw.sample(files, count)
    copies = [copy_of(file, draw, number % 3 != 1, number % 3 != 0) for number, file in enumerate(copied)]
    contents, sources = [*map(Path.read_bytes, files), *copies], [*files, *copied]
    groups = groups_of(np.concatenate([thumbnails_of(decode(each, 224)[None]) for each in contents]))
    shown = [{sources[row].stem for row in group} for group in groups]
    return sum(map(len, groups)) - sum(map(len, shown)), [own for own in shown if len(own) > 1]


if __name__ == "__main__":
    found, others = look_for_copies(sorted(Path(sys.argv[1]).glob("*/*.jpg")), 200)
    print(f"Found {found} of 200. Other groups: {others}")
