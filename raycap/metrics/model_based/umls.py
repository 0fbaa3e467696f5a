"""Finds UMLS concepts in a caption with the user's MedCAT pack.

Name the pack's unpacked folder, or each worker unpacks the zip for itself.
"""

import sys
from collections.abc import Hashable
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

from raycap.errors import InputError
from raycap.extras import needing

_TYPE_RANGES = (
    *((1, 2), (4, 5), (7, 8), (10, 26), (28, 34), (37, 75), (77, 83), (85, 104), (109, 109), (114, 114)),
    *((116, 116), (120, 123), (125, 127), (129, 131), (167, 171), (184, 185), (190, 192), (194, 197)),
    *((200, 201), (203, 204)),
)
SEMANTIC_TYPES = frozenset(f"T{each:03}" for low, high in _TYPE_RANGES for each in range(low, high + 1))
"""Those that the evaluator keeps."""


class ConceptLinker:
    def __init__(self, pack: Path) -> None:
        with needing("umls", "UMLS F1"):
            from medcat.cat import CAT

        try:
            if pack.is_file():
                # MedCAT would unpack beside the zip, where another worker could find half of it.
                self.unpacked = TemporaryDirectory()
                with ZipFile(pack) as archive:
                    archive.extractall(self.unpacked.name)
            # It prints as it converts an old pack.
            with redirect_stdout(sys.stderr):
                self.cat = CAT.load_model_pack(self.unpacked.name if pack.is_file() else str(pack))
        except (OSError, ValueError, BadZipFile) as error:
            raise InputError(f"Cannot load the MedCAT pack {pack}: {error}") from error
        concepts = self.cat.cdb.cui2info
        kept = {cui for cui, info in concepts.items() if not SEMANTIC_TYPES.isdisjoint(info["type_ids"])}
        if not kept:
            raise InputError(f"{pack} is not a UMLS pack: no concept in it has a UMLS semantic type.")
        self.cat.config.components.linking.filters.cuis = kept

    def __call__(self, text: str) -> frozenset[Hashable]:
        return frozenset(each["cui"] for each in self.cat.get_entities(text).get("entities", {}).values())
