"""A CNN tagger as an ONNX graph of one image, shaped for ONNX Runtime's CPU kernels."""

import warnings
from copy import deepcopy
from io import BytesIO
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from PIL import Image
from torch.nn import functional

from raycap.concepts.taggers.onnx_scorer import PIXELS, OnnxScorer
from raycap.models.pixels import Normalise

TOLERANCE = 1e-2
"""Between torch's logits and the graph's, relative to the largest."""


class NotExported(Exception):
    pass


@torch.no_grad()
def exported(model: torch.nn.Module, size: int) -> bytes:
    """The graph is used only if it gives torch's logits on an image that it was not traced with."""
    # Smooth and grey, because on noise a deep network's activations can grow until rounding decides.
    coarse = np.random.default_rng(0).integers(0, 200, (2, 6, 6), np.uint8)
    traced, probe = (
        np.array(Image.fromarray(each).resize((size, size)).convert("RGB"))[None] for each in coarse
    )
    expected, file = model.eval()(torch.tensor(probe)).numpy(), BytesIO()
    model = deepcopy(model)
    for name, module in list(model.named_modules()):
        if isinstance(module, Normalise) and module.size not in (None, size):
            model.set_submodule(name, _Resizing(module, size))
    try:
        with warnings.catch_warnings(action="ignore"):
            # The tracing exporter takes a second, and its successor more than ten.
            torch.onnx.export(
                model,
                (torch.tensor(traced),),
                file,  # type: ignore[arg-type]
                input_names=[PIXELS],
                opset_version=17,
                dynamo=False,
            )
        graph = _blocked(onnx.load_from_string(file.getvalue())).SerializeToString()
        difference = np.abs(OnnxScorer(graph).logits(probe[0]) - expected[0]).max()
    except Exception as error:  # The exporter and the runtime each have many types of their own.
        raise NotExported(str(error).partition("\n")[0]) from error
    if not difference <= TOLERANCE * max(1, np.abs(expected).max()):
        raise NotExported(f"its logits differ by {difference:.1e}")
    return graph


class _Resizing(torch.nn.Module):
    """The exporter knows no antialiased resize. It is linear, so a product for each axis does the same."""

    def __init__(self, normalise: Normalise, size: int) -> None:
        super().__init__()
        identity, shape = torch.eye(size)[None, None], (normalise.size or size, size)
        self.matrix = functional.interpolate(identity, shape, mode="bicubic", antialias=True)[0, 0]
        self.normalise, normalise.size = normalise, None

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        return self.matrix @ self.normalise(pixels) @ self.matrix.T


def _blocked(model: Any) -> Any:
    """Keeps squeeze-and-excitation in the blocked layout of the convolutions around it.

    The runtime leaves that layout for a mean or a broadcast, and not for a pooling or a resize.
    """
    shapes = {
        value.name: [each.dim_value for each in value.type.tensor_type.shape.dim]
        for value in onnx.shape_inference.infer_shapes(model).graph.value_info
    }
    nodes = []
    for node in model.graph.node:
        given, made = [shapes.get(name, []) for name in node.input], shapes.get(node.output[0], [])
        if node.op_type == "ReduceMean" and len(given[0]) == 4 and made == [*given[0][:2], 1, 1]:
            node = helper.make_node("GlobalAveragePool", node.input, node.output)
        elif (
            node.op_type == "Mul"
            and len(made) == 4
            and min(made[2:]) > 1
            and given == [made, [*made[:2], 1, 1]]
        ):
            scales, gate = f"{node.output[0]}/scales", f"{node.output[0]}/gate"
            model.graph.initializer.append(numpy_helper.from_array(np.array([1, 1, *made[2:]], "f"), scales))
            nearest = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            nodes.append(helper.make_node("Resize", [node.input[1], "", scales], [gate], **nearest))
            node = helper.make_node("Mul", [node.input[0], gate], node.output)
        nodes.append(node)
    graph = model.graph
    graph.CopyFrom(helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer))
    return model
