"""INT8 for a graph's large matrix products, with a fixed scale for each input channel.

Fixed scales keep a score independent of its neighbors, which scales taken from each call's own
inputs would not. Only the history half is quantized: attention averages its rounding errors over
many tokens, while those of a candidate's own layers go straight into its score.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import openvino as ov
from openvino import opset13

from ccformer.features.arrays import Array

Ranges = Mapping[str, Array]
"""For each product, by name, the largest magnitude expected in each channel of its input."""

_MIN_WIDTH = 64
_HEADROOM = 1.1


def find_large_products(model: Any) -> dict[str, Any]:
    """Return the products with constant weights that are large enough to gain from INT8."""
    return {
        node.get_friendly_name(): node
        for node in model.get_ordered_ops()
        if node.get_type_name() == "MatMul"
        and not node.get_transpose_b()
        and node.input_value(1).get_node().get_type_name() == "Constant"
        and min(node.input_value(1).shape[-2], node.input_value(1).shape[-1]) >= _MIN_WIDTH
    }


def measure_ranges(core: Any, model: Any, examples: Iterable[Mapping[str, Array]]) -> Ranges:
    if not (products := find_large_products(model)):
        return {}
    row_axis = np.array([-2])
    peaks = [
        opset13.reduce_max(opset13.absolute(product.input_value(0)), row_axis, True)
        for product in products.values()
    ]
    probe = core.compile_model(
        ov.Model(peaks, model.get_parameters()), "CPU", {"INFERENCE_PRECISION_HINT": "f32"}
    )
    names = [port.any_name for port in probe.inputs]
    measured = [probe({name: inputs[name] for name in names}).to_tuple() for inputs in examples]
    largest = (_HEADROOM * np.max(peaks, axis=0) for peaks in zip(*measured, strict=True))
    return dict(zip(products, largest, strict=True))


def quantize_model(model: Any, ranges: Ranges) -> None:
    """Rewrite the products in `ranges` in the form that OpenVINO runs in INT8."""
    rounded = {}
    for name, product in find_large_products(model).items():
        if name not in ranges:
            continue
        inputs, weights = product.input_value(0), product.input_value(1).get_node().get_data()
        step = np.maximum(ranges[name], 1e-6).astype(np.float32) / 127
        if (source := (inputs.get_node().get_name(), inputs.get_index())) not in rounded:
            bounds = (np.asarray(x, np.float32) for x in (-128 * step, 127 * step, -128, 127))
            rounded[source] = opset13.fake_quantize(inputs, *map(opset13.constant, bounds), 256)

        # Each input channel's step moves into the weights, which get a scale per output.
        weights = weights * step.reshape(*weights.shape[:-1], 1)
        scales = np.maximum(np.abs(weights).max(-2, keepdims=True), 1e-12) / 127
        integers = opset13.convert(
            opset13.constant(np.rint(weights / scales).astype(np.int8)), "f32"
        )
        product.input(0).replace_source_output(rounded[source].output(0))
        product.input(1).replace_source_output(opset13.multiply(integers, scales).output(0))
    model.validate_nodes_and_infer_types()
