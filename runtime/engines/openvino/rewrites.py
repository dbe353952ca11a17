"""Changes to a graph that help OpenVINO alone, and leave its results as they are."""

from typing import Any

import numpy as np
from openvino import opset13


def rewrite_graph(model: Any) -> None:
    for node in model.get_ops():
        if node.get_type_name() == "MatMul":
            _fold_key_transpose(node)
        elif node.get_type_name() == "ReduceSum":
            _skip_sum_of_one(node)


def _fold_key_transpose(product: Any) -> None:
    """Use the product's transpose flag, which ONNX lacks: fused attention is then faster."""
    keys = product.input_value(1).get_node()
    if keys.get_type_name() == "Transpose" and _get_axes(keys) == [0, 2, 3, 1]:
        by_head = opset13.transpose(keys.input_value(0), np.array([0, 2, 1, 3]))
        folded = opset13.matmul(product.input_value(0), by_head, False, True)
        product.output(0).replace(folded.output(0))


def _skip_sum_of_one(total: Any) -> None:
    terms, axes = total.input_values()
    if not total.get_keep_dims() and all(
        terms.partial_shape[axis] == 1 for axis in _get_axes(total)
    ):
        total.output(0).replace(opset13.squeeze(terms, axes).output(0))


def _get_axes(node: Any) -> list[int]:
    return [*map(int, node.input_value(1).get_node().get_data().flat)]
