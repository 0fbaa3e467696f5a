"""An image's modality, as its gold labels state it."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from raycap.corpus.columnar.arrays import BATCH
from raycap.corpus.corpus import Split

SEVERAL, UNSTATED = "Several", "Not stated"

_CONCEPTS = {
    "C0040405": "CT",
    "C0024485": "MRI",
    "C1306645": "X-ray",
    "C0041618": "Ultrasound",
    "C0002978": "Angiography",
    "C0032743": "PET",
    "C1699633": "PET",
    "C0920367": "OCT",
}
_WORDS = re.compile(
    r"\b(?:(ct|hrct|cbct|computed tomography)|(mri?|magnetic resonance)|(x-?rays?|radiographs?|radiography)"
    r"|(ultraso\w+|sonogra\w+|echocardiogra\w+)|(angiogra\w+)|(pet)|(oct))\b"
)
_NAMES = list(dict.fromkeys(_CONCEPTS.values()))


def modalities(split: Split, ids: Collection[str]) -> list[str]:
    """By the manual concepts, else by all gold concepts, else by the words of the gold caption."""
    tables: list[Mapping[str, Any]] = [split.manual or {}, split.concepts or {}, split.captions or {}]
    # A column finds one ID slowly.
    *concepts, captions = (dict(each.items()) for each in tables) if len(ids) > BATCH else tables

    def of(key: str) -> str:
        by_concepts = ({_CONCEPTS[cui] for cui in each.get(key, ()) if cui in _CONCEPTS} for each in concepts)
        found = next(filter(None, by_concepts), None) or {
            _NAMES[(match.lastindex or 1) - 1] for match in _WORDS.finditer(captions.get(key, "").lower())
        }
        return SEVERAL if len(found) > 1 else next(iter(found), UNSTATED)

    return [of(key) for key in ids]
