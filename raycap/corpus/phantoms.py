"""A synthetic corpus whose modality, region and lesion can be seen in each image. It is not medical data."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SIZE = 128
NOTICE = "README.txt"
"""Written last, so a folder that has it is complete."""
Box = tuple[float, float, float, float]


class Modality(NamedTuple):
    cui: str
    name: str
    opening: str
    tissue: int
    rim: int
    noise: float
    blur: float


class Region(NamedTuple):
    cui: str
    name: str
    outline: Box
    organs: tuple[Box, ...]


class Lesion(NamedTuple):
    cui: str
    name: str
    wording: str


MODALITIES = (
    Modality("C0040405", "X-Ray Computed Tomography", "Axial CT scan", 105, 235, 3, 0.0),
    Modality("C0024485", "Magnetic Resonance Imaging", "T2-weighted MRI", 150, 60, 5, 0.6),
    Modality("C1306645", "Plain x-ray", "Frontal radiograph", 135, 135, 2, 1.6),
    Modality("C0041618", "Ultrasonography", "Ultrasound view", 85, 85, 26, 0.8),
)
REGIONS = (
    Region("C0817096", "Chest", (10, 12, 118, 116), ((44, 22, 60, 106), (68, 22, 84, 106))),
    Region("C0000726", "Abdomen", (4, 22, 124, 106), ((54, 78, 74, 98),)),
    Region("C0037303", "Bone structure of cranium", (16, 4, 112, 124), ((61, 14, 67, 114),)),
)
REGION_WORDS = ("chest", "abdomen", "head")
LESIONS = (
    Lesion("C0028259", "Nodule", "a bright solid nodule"),
    Lesion("C0010709", "Cyst", "a dark, fluid-filled cyst"),
)


@dataclass(frozen=True)
class Phantom:
    image: Image.Image
    cuis: list[str]
    """Modality, region and then the lesion, if there is one."""
    caption: str
    box: tuple[int, int, int, int] | None
    """The lesion's left, top, right and bottom, in pixels."""


def draw_phantom(rng: np.random.Generator) -> Phantom:
    modality, place = MODALITIES[rng.integers(len(MODALITIES))], int(rng.integers(len(REGIONS)))
    region, kind = REGIONS[place], int(rng.integers(len(LESIONS) + 1))
    image = Image.new("L", (SIZE, SIZE), 45 if modality.name == "Plain x-ray" else 0)
    pen = ImageDraw.Draw(image)
    pen.ellipse(tuple(region.outline + rng.uniform(-3, 3, 4)), modality.tissue, modality.rim, width=5)
    for organ in region.organs:
        pen.ellipse(tuple(organ + rng.uniform(-2, 2, 4)), modality.tissue + (55 if place else -45))

    cuis, box = [modality.cui, region.cui], None
    finding = "with no focal lesion"
    if kind < len(LESIONS):
        # As in radiology, the patient's right is on the left of the image.
        side, x = ("right", 36) if rng.random() < 0.5 else ("left", 92)
        x, y, radius = x + int(rng.integers(-4, 5)), int(rng.integers(46, 83)), int(rng.integers(9, 13))
        box = (x - radius, y - radius, x + radius, y + radius)
        pen.ellipse(box, 5 if kind else 255)
        cuis.append(LESIONS[kind].cui)
        finding = f"showing {LESIONS[kind].wording} on the {side}"

    levels = np.asarray(image.filter(ImageFilter.GaussianBlur(modality.blur)))
    noisy = np.clip(levels + rng.normal(0, modality.noise, levels.shape), 0, 255).astype(np.uint8)
    caption = f"{modality.opening} of the {REGION_WORDS[place]} {finding}."
    return Phantom(Image.fromarray(noisy), cuis, caption, box)


def write_phantoms(folder: Path, counts: Mapping[str, int], seed: int = 0) -> None:
    """Write a corpus in the ROCOv2 layout, with the lesions' boxes in `<split>_boxes.csv`."""
    for number, (split, count) in enumerate(counts.items()):
        (folder / split).mkdir(parents=True, exist_ok=True)
        drawn = {
            f"phantom_{split}_{index}": draw_phantom(np.random.default_rng([seed, number, index]))
            for index in range(count)
        }
        for key, phantom in drawn.items():
            phantom.image.save(folder / split / f"{key}.png")
        rows = drawn.items()
        _table(folder / f"{split}_captions.csv", "ID,Caption", ((key, each.caption) for key, each in rows))
        for name, kept in (("concepts", 3), ("concepts_manual", 2)):
            cuis = ((key, ";".join(each.cuis[:kept])) for key, each in rows)
            _table(folder / f"{split}_{name}.csv", "ID,CUIs", cuis)
        boxes = ((key, each.cuis[-1], *each.box) for key, each in rows if each.box)
        _table(folder / f"{split}_boxes.csv", "ID,CUI,left,top,right,bottom", boxes)
    names = [each[:2] for group in (MODALITIES, REGIONS, LESIONS) for each in group]
    _table(folder / "cui_mapping.csv", "CUI,Canonical name", names)
    (folder / NOTICE).write_text("Synthetic phantoms drawn by raycap. They show no real anatomy.\n")


def _table(path: Path, header: str, rows: Iterable[Sequence[object]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows([header.split(","), *rows])
