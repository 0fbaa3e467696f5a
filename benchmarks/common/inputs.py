"""Real images and captions from RAYCAP_SHARED, or phantoms where it is not set."""

import csv
import os
import shutil
from collections.abc import Mapping
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from raycap.corpus.layouts.discover import open_corpus
from raycap.corpus.phantoms import draw_phantom, write_phantoms
from raycap.corpus.tables.labels import read_captions

SHARED = os.environ.get("RAYCAP_SHARED")
SOURCE = "ROCO's images and captions" if SHARED else "phantoms, because RAYCAP_SHARED is not set"


def captions(count: int) -> list[str]:
    """Distinct ones, from the training split."""
    if SHARED:
        texts = read_captions(f"{SHARED}/data/roco-sample/train_captions.csv").values()
        return list(dict.fromkeys(text for text in texts if any(map(str.isalpha, text))))[:count]
    rng = np.random.default_rng(0)
    return [" ".join(draw_phantom(rng).caption for _ in range(rng.integers(1, 5))) for _ in range(count)]


class Example(NamedTuple):
    file: Path
    caption: str
    concepts: list[str]


class Inputs:
    """JPEG files of up to 512 pixels a side, copied into `folder` so that they can be linked to."""

    def __init__(self, folder: Path) -> None:
        self.folder, originals = folder, folder / "originals"
        originals.mkdir(parents=True)
        if not SHARED:
            write_phantoms(folder / "phantoms", {"test": 64})
        corpus = open_corpus(f"{SHARED}/data/roco-sample" if SHARED else folder / "phantoms")
        self.names, self.examples = corpus.names, []
        for key in corpus.split("test").ids:
            source, file = corpus.split("test").files[key].path, originals / f"{key}.jpg"
            if SHARED:
                shutil.copyfile(source, file)
            else:
                Image.open(source).convert("RGB").resize((512, 400)).save(file)
            caption, concepts = (corpus.labels("test", task)[key] for task in ("captions", "concepts"))
            self.examples.append(Example(file, caption, concepts))

    def first(self, count: int) -> list[Example]:
        """They repeat where there are too few."""
        return list(islice(cycle(self.examples), count))

    def pixels(self, count: int, size: int) -> np.ndarray:
        from raycap.corpus.images.decode import decode

        return np.stack([decode(each.file.read_bytes(), size) for each in self.first(count)])

    def corpus(self, counts: Mapping[str, int]) -> Path:
        """A corpus of hard links, whose IDs sort in the examples' order."""
        root = self.folder / "-".join(f"{split}{count}" for split, count in counts.items())
        for split, count in counts.items() if not root.exists() else ():
            (root / split).mkdir(parents=True)
            rows = {f"{split}_{number:07}": each for number, each in enumerate(self.first(count))}
            for key, each in rows.items():
                os.link(each.file, root / split / f"{key}.jpg")
            _table(
                root / f"{split}_captions.csv", {"ID": "Caption"} | {k: v.caption for k, v in rows.items()}
            )
            concepts = {key: ";".join(each.concepts) for key, each in rows.items()}
            _table(root / f"{split}_concepts.csv", {"ID": "CUIs"} | concepts)
        _table(root / "cui_mapping.csv", {"CUI": "Canonical name"} | self.names)
        return root


def _table(path: Path, rows: Mapping[str, str]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows.items())
