"""One picture of many of a corpus's images, as raycap decodes them."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from io import BytesIO
from itertools import islice

import numpy as np
from PIL import Image, ImageDraw

from raycap.corpus.corpus import Corpus, image_content
from raycap.corpus.images.basics import Unreadable
from raycap.corpus.images.views import STUDY_VIEWS, decode_views, views_in
from raycap.corpus.images.windows import Windows
from raycap.corpus.volumes import unit_of
from raycap.errors import InputError
from raycap.files import Place, locate

TILES, COLUMNS, SIDE = 96, 8, 160
GAP, LABEL = 6, 16
_LABEL_LETTERS = 26

Row = tuple[str, str]
"""A split, and an ID in it."""


def write_sheet(place: Place, corpus: Corpus, blank: Sequence[Row], window: Windows | None = None) -> int:
    """Returns how many images it shows: first some of the `blank`, then others from all over the corpus."""
    slots = STUDY_VIEWS if any(unit_of(corpus, name) != "image" for name in corpus.splits) else 1
    room, flagged = TILES // slots, set(blank)
    others = [(name, key) for name, split in corpus.splits.items() for key in split.ids]
    others = [row for row in others if row not in flagged]
    rows = _spread(blank, max(room // 4, room - len(others)))
    rows += _spread(others, room - len(rows))
    tiles = list(islice(_tiles(corpus, rows, slots, window), TILES))
    across, down = SIDE + GAP, SIDE + LABEL + GAP
    lines = max(1, -(-len(tiles) // COLUMNS))
    sheet = Image.new("RGB", (COLUMNS * across + GAP, lines * down + GAP), "#30343c")
    for number, (row, pixels) in enumerate(tiles):
        left, top = GAP + number % COLUMNS * across, GAP + number // COLUMNS * down
        sheet.paste(Image.fromarray(pixels), (left, top))
        label = " ".join(row[1].split())[-_LABEL_LETTERS:]
        ImageDraw.Draw(sheet).text((left, top + SIDE + 2), label, "orange" if row in flagged else "white")
    sheet.save(content := BytesIO(), "PNG")
    fs, path = locate(place)
    try:
        if not fs.async_impl:  # An object store would be asked to create the bucket.
            fs.makedirs(fs._parent(path), exist_ok=True)
        fs.pipe_file(path, content.getvalue())
    except OSError as error:
        raise InputError(f"Cannot write {place}: {error.strerror or error}.") from None
    return len(tiles)


def _spread(rows: Sequence[Row], most: int) -> list[Row]:
    count = min(most, len(rows))
    return [rows[part * len(rows) // count] for part in range(count)]


def _tiles(
    corpus: Corpus, rows: Sequence[Row], slots: int, window: Windows | None
) -> Iterator[tuple[Row, np.ndarray]]:
    read = partial(image_content, corpus.fs)
    for name, key in rows:
        with suppress(Unreadable):
            views = decode_views(corpus.splits[name].images_of(key), read, slots, SIDE, "pad", window=window)
            yield from (((name, key), view) for view in views_in(views))
