"""Tag and caption radiology images at scale, on Ray."""

from importlib import import_module
from typing import Any

from raycap.errors import InputError, RaycapError

__version__ = "0.1.0"
__all__ = [
    "BatchPredictor",
    "InputError",
    "RaycapError",
    "bench",
    "caption",
    "compare",
    "doctor",
    "duplicates",
    "embed",
    "evaluate",
    "explain_run",
    "export",
    "load",
    "manage_store",
    "open_archive",
    "predict",
    "read_image",
    "read_rows",
    "refit",
    "run",
    "search",
    "serve",
    "submit",
    "sweep",
]

_COMMANDS = {
    "BatchPredictor": "raycap.predicting.batch_predictor",
    "bench": "raycap.benchmarking.bench",
    "caption": "raycap.api.published",
    "compare": "raycap.api.compare",
    "doctor": "raycap.checkup.doctor",
    "duplicates": "raycap.searching.duplicates",
    "embed": "raycap.api.published",
    "evaluate": "raycap.evaluating.evaluate",
    "explain_run": "raycap.api.explain",
    "export": "raycap.exporting.export",
    "load": "raycap.predicting.predictor",
    "manage_store": "raycap.api.manage_store",
    "open_archive": "raycap.searching.archive",
    "predict": "raycap.api.predict",
    "read_image": "raycap.corpus.images.reading",
    "read_rows": "raycap.api.read_rows",
    "refit": "raycap.api.refit",
    "run": "raycap.api.run",
    "search": "raycap.searching.archive",
    "serve": "raycap.serving.serve",
    "submit": "raycap.submitting.submit",
    "sweep": "raycap.sweeping.sweep",
}


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the method packages import on a host with no Ray or storage.
    if name in _COMMANDS:
        return getattr(import_module(_COMMANDS[name]), name)
    if name == "concepts":
        return import_module("raycap.concepts")
    raise AttributeError(f"module 'raycap' has no attribute {name!r}")
