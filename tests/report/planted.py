"""A run whose errors and boxes are known, because they were planted."""

import csv
import shutil

import numpy as np
from PIL import Image

from raycap.corpus.layouts.discover import open_corpus
from raycap.explain.regions import WHOLE, Region, stored
from tests.report.canned import Canned

CYST, NODULE, CHEST = "C0010709", "C0028259", "C0817096"
BROKEN, WIDE = "phantom_test_23", "phantom_test_0"


class PlantedBoxes(Canned):
    kind, yields = "planted_boxes", "explanations"

    sure_from: float = 0.5

    def row(self, key):
        corner = (0.25, 0.5, 0.75, 0.875)
        return stored(
            [
                Region("CT", WHOLE, modality=True),
                Region("nodule", corner, peak=(0.5, 0.6), method="cam", confidence=0.93),
                Region("bright", corner, uncertain=True, peak=(0.5, 0.6), method="qformer", confidence=0.21),
                Region("solid", (0.26, 0.51, 0.4, 0.6), method="vlm"),
                Region(
                    "lesion",
                    (0.6, 0.1, 0.9, 0.3),
                    uncertain=True,
                    peak=(0.7, 0.2),
                    method="cam",
                    confidence=0.8,
                ),
                Region("left", WHOLE, uncertain=True, method="qformer", confidence=0),
            ]
        )


class Planted:
    """The gold, but for three missed cysts, two false chests, swapped sides, and two more words."""

    def __init__(self, phantoms, folder):
        self.data, self.run = shutil.copytree(phantoms, folder / "corpus"), folder / "run"
        Image.open(path := self.data / f"test/{WIDE}.png").resize((256, 128)).save(path)
        (self.data / f"test/{BROKEN}.png").write_bytes(b"")
        names = self.data / "cui_mapping.csv"
        names.write_text(names.read_text().replace("Abdomen", "Abdominal structure"))
        corpus = open_corpus(self.data)
        self.test = test = corpus.splits["test"]
        sound = [key for key in test.ids if key != BROKEN]
        self.cysts = [key for key in sound if CYST in test.concepts[key]]
        self.missed, self.false = (
            self.cysts[:3],
            [key for key in sound if CHEST not in test.concepts[key]][:2],
        )
        self.swapped = [key for key in sound if "left" in test.captions[key]][-4:]
        self.dropped, self.added = [key for key in sound if "solid" in test.captions[key]][-2:], sound[-1:]

        concepts, captions = {}, {}
        for split in corpus.splits.values():
            concepts |= {key: set(cuis) for key, cuis in split.concepts.items()}
            captions |= split.captions
        for keys, cui in ((self.missed, CYST), (self.false, CHEST)):
            concepts |= {key: concepts[key] ^ {cui} for key in keys}
        changes = (
            (self.swapped, "left", "right"),
            (self.dropped, "solid ", ""),
            (self.added, ".", " (arrow)."),
        )
        for keys, old, new in changes:
            captions |= {key: captions[key].replace(old, new) for key in keys}
        self.written = captions
        scores = np.array([[cui in own for cui in corpus.names] for own in concepts.values()], np.float32)
        np.savez(folder / "scores.npz", ids=[*concepts], cuis=[*corpus.names], scores=scores)
        with (folder / "captions.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("ID", "Caption"), *captions.items()])
        self.steps = {
            "pixels": {"use": "decode", "size": 16},
            "scores": {"use": "import_scores", "files": [str(folder / "scores.npz")]},
            "concepts": {"use": "threshold", "scores": "scores", "value": 0.9},
            "captions": {"use": "import_captions", "files": [str(folder / "captions.csv")]},
            "boxes": {"use": "planted_boxes", "images": "pixels"},
        }
