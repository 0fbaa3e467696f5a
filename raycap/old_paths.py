"""Keeps the import paths of public names working after their modules have moved."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "raycap.captions.captioner": "raycap.captions.instructblip.captioner",
    "raycap.decoding.settings": "raycap.models.decoding.settings",
    "raycap.matching.models": "raycap.models.image_text.loading",
    "raycap.pretrained": "raycap.models.pretrained",
    "raycap.steps.base": "raycap.steps.core.contract",
    "raycap.steps.combiner": "raycap.steps.core.combiner",
    "raycap.steps.context": "raycap.steps.core.contract",
    "raycap.steps.mapping": "raycap.steps.core.row_mapping",
    "raycap.steps.training": "raycap.steps.core.training",
}
_EMPTIED = ("raycap.decoding", "raycap.matching")


class _Importer:
    """An old path gives the very module that the new one gives."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if name in _EMPTIED:
            return ModuleSpec(name, None, is_package=True)
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])


def install() -> None:
    sys.meta_path.append(_Importer())
