"""Runs an exported tagger on CPUs. It does not import torch, so an actor starts in a second."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

PIXELS = "pixels"


class OnnxScorer:
    """Each thread takes whole images, one at a time, which keeps the activations in its core's cache."""

    def __init__(self, graph: bytes, threads: int = 1) -> None:
        # Unless this is set before it loads, ONNX Runtime reports its use to Microsoft.
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self.pool = ThreadPoolExecutor(threads)

    def logits(self, image: np.ndarray) -> np.ndarray:
        """Of a study's images, the highest for each concept."""
        if image.ndim == 4:
            return np.max([self.logits(view) for slot, view in enumerate(image) if not slot or view.any()], 0)
        return self.session.run(None, {PIXELS: image[None]})[0][0]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Concept probabilities."""
        return np.exp(-np.logaddexp(0, -np.stack(list(self.pool.map(self.logits, pixels)))))
