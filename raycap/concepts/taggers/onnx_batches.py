"""Lets an exported tagger apply its last layer to many images at once."""

import onnx
from onnx import TensorProto, helper

from raycap.concepts.taggers.onnx_scorer import IMAGES


def for_batches(graph: bytes) -> bytes:
    """The backbone still takes one image at a time, and the logits stay the same to the bit.

    With thousands of concepts the last layer outgrows a core's cache, so it is read once for each batch.
    """
    model = onnx.load_from_string(graph)
    (*backbone, head), (image,), weights = model.graph.node, model.graph.input, model.graph.initializer
    own = set(head.input[1:])
    is_apart = own <= {each.name for each in weights} and not any(own & {*each.input} for each in backbone)
    if head.op_type != "Gemm" or not is_apart:
        return graph
    features = helper.make_tensor_value_info(head.input[0], TensorProto.FLOAT, None)
    one = helper.make_graph(backbone, "image", [image], [features], [w for w in weights if w.name not in own])
    head.input[0] = "batch/features"
    nodes = [
        helper.make_node("Scan", [IMAGES], ["batch/each"], body=one, num_scan_inputs=1),
        helper.make_node("Flatten", ["batch/each"], [head.input[0]]),
        head,
    ]
    shape = ["count", *(each.dim_value for each in image.type.tensor_type.shape.dim)]
    images = helper.make_tensor_value_info(IMAGES, TensorProto.UINT8, shape)
    logits = helper.make_tensor_value_info(head.output[0], TensorProto.FLOAT, None)
    model.graph.CopyFrom(
        helper.make_graph(nodes, "batch", [images], [logits], [w for w in weights if w.name in own])
    )
    return bytes(model.SerializeToString())
