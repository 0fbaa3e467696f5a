"""An exported tagger's convolutions in 8-bit integers, with ranges that real images set."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx

from raycap.concepts.taggers.onnx_scorer import PIXELS, OnnxScorer, runtime

_BETWEEN_CONVOLUTIONS = (
    "Add",
    "AveragePool",
    "Clip",
    "Concat",
    "GlobalAveragePool",
    "MaxPool",
    "Mul",
    "Relu",
    "Sigmoid",
)


class _Feed:
    def __init__(self, pixels: np.ndarray) -> None:
        self.feeds = ({PIXELS: image[None]} for image in pixels)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self.feeds, None)


def in_int8(graph: bytes, pixels: np.ndarray) -> bytes:
    """The first convolution, the pooling and the head stay in fp32: they cost little, and lose the most."""
    runtime()
    from onnxruntime import quantization

    model = onnx.load_from_string(graph)
    if not (nodes := _body(model.graph)):
        return graph
    with TemporaryDirectory() as folder:
        # It advises, through the root logger, a preparation that the exporter has done already.
        logging.root.addFilter(quiet := lambda record: "pre-processing" not in record.getMessage())
        try:
            quantization.quantize_static(
                model,
                file := Path(folder, "int8.onnx"),
                _Feed(pixels),
                op_types_to_quantize=["Conv", *_BETWEEN_CONVOLUTIONS],
                nodes_to_quantize=nodes,
                per_channel=True,
                activation_type=quantization.QuantType.QUInt8,
            )
        finally:
            logging.root.removeFilter(quiet)
        return file.read_bytes()


def rounding_error(graph: bytes, rounded: bytes, pixels: np.ndarray) -> float:
    """How far rounding moves the logits, as a share of how far they differ from image to image."""
    exact, rough = (np.stack(list(map(OnnxScorer(each).logits, pixels))) for each in (graph, rounded))
    return float(np.linalg.norm(rough - exact) / max(float(np.linalg.norm(exact - exact.mean(0))), 1e-12))


def _body(graph: Any) -> list[str]:
    """From the second convolution to the last, with the sum and the activation that follow it."""
    places = [place for place, node in enumerate(graph.node) if node.op_type == "Conv"]
    if len(places) < 2:
        return []
    end = places[-1] + 1
    while end < len(graph.node) and graph.node[end].op_type in ("Add", "Relu"):
        end += 1
    return [
        node.name for node in graph.node[places[1] : end] if node.op_type in ("Conv", *_BETWEEN_CONVOLUTIONS)
    ]
