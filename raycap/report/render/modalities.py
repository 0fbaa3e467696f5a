"""An image's modality, as its gold labels state it."""

import re
from collections.abc import Iterable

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
    r"|(ultraso\w+|sonogra\w+|echocardiogra\w+)|(angiogra\w+)|(pet)|(oct))\b",
    re.IGNORECASE,
)
_NAMES = list(dict.fromkeys(_CONCEPTS.values()))


def modalities(split: Split, ids: Iterable[str]) -> list[str]:
    """By the manual concepts, else by all gold concepts, else by the words of the gold caption."""

    def of(key: str) -> str:
        by_concepts = (
            {_CONCEPTS[cui] for cui in table.get(key, ()) if cui in _CONCEPTS}
            for table in (split.manual or {}, split.concepts or {})
        )
        found = next(filter(None, by_concepts), None) or {
            _NAMES[(match.lastindex or 1) - 1]
            for match in _WORDS.finditer((split.captions or {}).get(key, ""))
        }
        return SEVERAL if len(found) > 1 else next(iter(found), UNSTATED)

    return [of(key) for key in ids]
