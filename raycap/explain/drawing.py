"""Draws an image's regions: their boxes, and a sheet of their heat maps."""

from collections.abc import Sequence
from itertools import cycle

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from raycap.explain.heat import unpacked
from raycap.explain.regions import WHOLE, Region

Colour = tuple[int, int, int]
Edges = tuple[int, int, int, int]

GREY: Colour = (170, 170, 170)
# Okabe and Ito's colours, which colour-blind readers can tell apart.
PALETTE: tuple[Colour, ...] = (
    (230, 159, 0),
    (86, 180, 233),
    (0, 158, 115),
    (240, 228, 66),
    (213, 94, 0),
    (204, 121, 167),
)
LINE = 3
_TEXT, _MARGIN, _TERM_LETTERS = 15, 3, 32
_MODELS = {"cam": "tagger", "qformer": "captioner", "vlm": "VLM"}
_TILE, _COLUMNS = 256, 3


def colours_of(regions: Sequence[Region]) -> list[Colour]:
    """The boxes of one term share a colour."""
    terms = dict.fromkeys(region.term for region in regions if not region.modality)
    colours = dict(zip(terms, cycle(PALETTE)))
    return [GREY if region.modality else colours[region.term] for region in regions]


def is_placed(region: Region) -> bool:
    """False for a modality, and for a term whose heat map was empty. The box of both is the whole image."""
    return not (region.modality or (region.uncertain and region.peak is None and region.box == WHOLE))


def label_of(region: Region) -> str:
    """The term, with the model that the box explains and its confidence, as in "cyst (tagger 0.93)"."""
    term = " ".join(region.term.split())
    term = term if len(term) <= _TERM_LETTERS else f"{term[: _TERM_LETTERS - 3]}..."
    if region.modality:
        return term
    if not is_placed(region):
        return f"{term} (no place found)"
    strength = "" if region.confidence is None else f" {region.confidence:.2f}"
    return f"{term} ({_MODELS[region.method]}{strength})" if region.method else term


def draw_boxes(picture: Image.Image, regions: Sequence[Region]) -> Image.Image:
    canvas, pairs = picture.convert("RGB"), list(zip(regions, colours_of(regions), strict=True))
    for region, colour in pairs:
        if region.modality or is_placed(region):
            _outline(canvas, region, colour)
    taken: list[Edges] = []
    for region, colour in pairs:
        left, top, _, _ = _edges(canvas, region)
        taken.append(_label(canvas, label_of(region), (left, top), colour, taken))
    return canvas


def draw_heat(picture: Image.Image, regions: Sequence[Region]) -> Image.Image | None:
    """A tile for each region that has a map, with its peak marked. None if no region has one."""
    from matplotlib import colormaps

    small, tiles = picture.convert("RGB"), []
    small.thumbnail((_TILE, _TILE))
    for region, colour in zip(regions, colours_of(regions), strict=True):
        if region.heat and region.peak:
            heat = np.asarray(unpacked(region.heat).resize(small.size, Image.Resampling.BILINEAR)) / 255
            cover = 0.25 + 0.5 * heat[..., None]
            blend = (1 - cover) * np.asarray(small) + cover * 255 * colormaps["inferno"](heat)[..., :3]
            tile = Image.fromarray(blend.round().astype(np.uint8))
            _outline(tile, region, colour)
            ImageDraw.Draw(tile).circle(
                (region.peak[0] * tile.width, region.peak[1] * tile.height), LINE, "black", "white"
            )
            titled = Image.new("RGB", (_TILE, tile.height + _TEXT + 2 * _MARGIN))
            titled.paste(tile, ((_TILE - tile.width) // 2, titled.height - tile.height))
            _label(titled, label_of(region), (0, 0), colour, [])
            tiles.append(titled)
    if not tiles:
        return None
    (width, height), rows = tiles[0].size, -(-len(tiles) // _COLUMNS)
    sheet = Image.new("RGB", (width * min(len(tiles), _COLUMNS), height * rows))
    for number, each in enumerate(tiles):
        sheet.paste(each, (number % _COLUMNS * width, number // _COLUMNS * height))
    return sheet


def _edges(canvas: Image.Image, region: Region) -> Edges:
    """In pixels, with the right and bottom ones inside the box."""
    left, top, right, bottom = (
        round(edge * side) for edge, side in zip(region.box, canvas.size * 2, strict=True)
    )
    return left, top, max(left, right - 1), max(top, bottom - 1)


def _outline(canvas: Image.Image, region: Region, colour: Colour) -> None:
    pen, (left, top, right, bottom) = ImageDraw.Draw(canvas), _edges(canvas, region)
    if not region.uncertain:
        pen.rectangle((left, top, right, bottom), outline=colour, width=LINE)
        return
    across, down = (
        np.linspace(low, high - LINE + 1, max(2, (high - low) // (2 * LINE) + 1)).round().tolist()
        for low, high in ((left, right), (top, bottom))
    )
    dots = [(x, y) for x in across for y in (down[0], down[-1])]
    for x, y in dots + [(x, y) for x in (across[0], across[-1]) for y in down]:
        pen.rectangle((x, y, x + LINE - 1, y + LINE - 1), colour)


def _label(
    canvas: Image.Image, text: str, corner: tuple[int, int], colour: Colour, taken: Sequence[Edges]
) -> Edges:
    """Writes above the corner, or as near below or above as is free. Returns the place that it took."""
    pen, font = ImageDraw.Draw(canvas), ImageFont.load_default(_TEXT)
    width, height = round(pen.textlength(text, font)) + 2 * _MARGIN, _TEXT + 2 * _MARGIN
    left, first = max(0, min(corner[0], canvas.width - width)), max(0, corner[1] - height)

    def is_free(top: int) -> bool:
        return not any(a < left + width and left < c and b < top + height and top < d for a, b, c, d in taken)

    below, above = range(first, canvas.height - height + 1, height), range(first, -1, -height)
    top = next(filter(is_free, (*below, *above)), first)
    pen.rectangle((left, top, left + width - 1, top + height - 1), colour)
    pen.text((left + _MARGIN, top + height / 2), text, "black", font, anchor="lm")
    return left, top, left + width, top + height
