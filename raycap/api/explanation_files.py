"""The files of `raycap explain`: for each image, its boxes, its heat maps and its regions as JSON."""

import hashlib
from collections.abc import Sequence
from io import BytesIO
from typing import Any
from urllib.parse import quote

from PIL import Image

from raycap.corpus import submissions
from raycap.corpus.corpus import content_of
from raycap.corpus.images.basics import Unreadable
from raycap.explain.drawing import draw_boxes, draw_heat
from raycap.explain.frames import picture_of
from raycap.explain.regions import Region, regions_in
from raycap.job import outputs
from raycap.job.plan import Plan
from raycap.job.rejects import rejects_of
from raycap.job.run_record import RUN
from raycap.steps.core.contract import Node
from raycap.store.folder import Folder
from raycap.store.shards import read_all

LONGEST_SIDE = 768
_LONGEST_NAME = 160


def file_stem(key: str) -> str:
    """A name inside the folder that no other ID has, whatever the ID holds."""
    stem = quote(key, safe="").replace(".", "%2E")
    if f"{stem}.json".lower() == RUN:
        return f"%{ord(stem[0]):02X}{stem[1:]}"
    if len(stem) > _LONGEST_NAME:
        return f"{stem[:_LONGEST_NAME]}+{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    return stem


def write_explanations(out: Folder, plan: Plan, split: str, ids: Sequence[str]) -> dict[str, Any]:
    """The plan's last node explains, and its rows are stored."""
    node, files = plan.nodes[-1], plan.corpus.splits[split].files
    unreadable = {key: reason for (_, key), reason in rejects_of(plan.nodes).items()}
    rejects, written = {}, 0
    shards: dict[int, list[str]] = {}
    wanted = set(ids)
    for place, key in enumerate(plan.corpus.splits[split].ids):
        if key in wanted:
            shards.setdefault(place // plan.job.shard_size, []).append(key)
    for number, keys in shards.items():
        rows = _rows(node, split, number)
        captions = _rows(node.input("captions"), split, number) if "captions" in node.inputs else {}
        for key in keys:
            try:
                if key not in rows:
                    raise Unreadable(unreadable.get(key, "cannot be read"))
                picture, (width, height) = picture_of(content_of(plan.corpus.fs, files[key]), LONGEST_SIDE)
            except Unreadable as reason:
                rejects[key] = str(reason)
                continue
            caption = next(iter(captions.get(key, ())), None)
            about = {"id": key, "width": width, "height": height, "caption": caption, "step": node.name}
            _write(out, about, picture, regions_in(rows[key]))
            written += 1
    out.write(outputs.REJECTS, submissions.rejects_table(rejects.items()))
    return {"out": out.address, "step": node.name, "images": written, "rejects": len(rejects)}


def _rows(node: Node, split: str, number: int) -> dict[str, list[str]]:
    return dict(zip(*read_all([node.shards(split)[number]]), strict=True))


def _write(out: Folder, about: dict[str, Any], picture: Image.Image, regions: list[Region]) -> None:
    stem = file_stem(about["id"])
    out.write(f"{stem}.png", _png(draw_boxes(picture, regions)))
    if sheet := draw_heat(picture, regions):
        out.write(f"{stem}.heat.png", _png(sheet))
    else:
        out.remove(f"{stem}.heat.png")
    sides = (about["width"], about["height"]) * 2
    entries = [
        region._asdict()
        | {"pixels": [round(edge * side) for edge, side in zip(region.box, sides, strict=True)]}
        for region in regions
    ]
    out.write_record(f"{stem}.json", about | {"regions": entries})


def _png(image: Image.Image) -> bytes:
    content = BytesIO()
    image.save(content, "PNG", compress_level=3)
    return content.getvalue()
