"""Runs an exported tagger on CPUs. It does not import torch, so an actor starts in a second."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from raycap.models.cpu import has_vnni

PIXELS = "pixels"
IMAGES = "images"
"""The input of a graph that `for_batches` has made, in place of PIXELS."""


def runtime() -> Any:
    # Unless this is set before it loads, ONNX Runtime reports its use to Microsoft.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    return onnxruntime


class OnnxScorer:
    """Each thread takes whole images, one at a time, which keeps the activations in its core's cache."""

    def __init__(self, graph: bytes, threads: int = 1) -> None:
        onnxruntime = runtime()
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.x64quantprecision", "0" if has_vnni() else "1")
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self.takes_batches = self.session.get_inputs()[0].name == IMAGES
        self.threads, self.pool = threads, ThreadPoolExecutor(threads)

    def logits(self, image: np.ndarray) -> np.ndarray:
        """Of a study's images, the highest for each concept."""
        if image.ndim == 4:
            return np.max([self.logits(view) for slot, view in enumerate(image) if not slot or view.any()], 0)
        given = {IMAGES: image[None, None]} if self.takes_batches else {PIXELS: image[None]}
        return self.session.run(None, given)[0][0]

    def _logits_of(self, pixels: np.ndarray) -> np.ndarray:
        if self.takes_batches and pixels.ndim == 4:
            return self.session.run(None, {IMAGES: pixels[:, None]})[0]
        return np.stack(list(map(self.logits, pixels)))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Concept probabilities."""
        parts = np.array_split(pixels, min(self.threads, len(pixels)))
        # With one part, the callers may be threads that share this scorer.
        logits = np.concatenate(list((self.pool.map if len(parts) > 1 else map)(self._logits_of, parts)))
        return np.exp(-np.logaddexp(0, -logits))
