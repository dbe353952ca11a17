"""Each kernel against NumPy, on every instruction set that this machine can run or emulate."""

import ctypes
import functools
import mmap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite import ir

from ccformer.runtime.engines.fused import instruction_sets, matmul
from ccformer.runtime.engines.fused.kernels import KERNELS, attention, key_values
from ccformer.runtime.engines.fused.kernels.base import Target
from ccformer.runtime.engines.fused.simd import round_up
from ccformer.runtime.plan import operators as ops
from ccformer.runtime.plan.tensors import HISTORY, SINGLE_ROW, Rows, TensorType

HOST_SETS = instruction_sets.list_host_instruction_sets()
# Emulation covers the tiling and the int8 arithmetic of the instruction sets that the host lacks.
SETS = [*HOST_SETS, *(x.emulate() for x in instruction_sets.INSTRUCTION_SETS if x not in HOST_SETS)]
TOLERANCES = {"int16": 1e-3, "int8": 5e-2}
ROW_COUNTS = st.sampled_from([1, 2, 3, 5, 8, 15, 16, 17, 31, 33, 70, 129, 300])
PATTERNS = st.sampled_from(["normal", "zeros", "huge", "tiny", "constant", "outlier", "zero rows"])
CASES = st.tuples(st.integers(0, 2**32), ROW_COUNTS, PATTERNS)

pytestmark = pytest.mark.parametrize(
    "isa", SETS, ids=lambda x: x.name + "-emulated" * x.is_emulated
)
precisions = pytest.mark.parametrize("precision", TOLERANCES)
cases = settings(max_examples=30)


def copy_before_guard_page(array):
    """A kernel that reads or writes past the end of the copy is killed."""
    size = round_up(max(array.nbytes, 1), mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + size)
    assert ctypes.CDLL(None).mprotect(guard, mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


@functools.cache
def compile_kernel(operator, types, target):
    kernel, module = KERNELS[operator.op](operator, types, target), ir.Module()
    kernel.emit_function(module, "kernel")
    return kernel, instruction_sets.compile_module(module)


def run_kernel(isa, operator, inputs, weights=None, precision="int16", table=(None, None)):
    """Each input is (type, array, row count). Memory that is not an input starts as NaN."""
    types = tuple(type_ for type_, _, _ in inputs)
    kernel, engine = compile_kernel(operator, types, Target(isa, precision))
    output_type = kernel.output_type
    axis, size = output_type.rows
    row_count = -(-max(count for *_, count in inputs) // size) if axis == "history" else size
    if operator.op in ("attention", "folded_attention"):
        row_count = inputs[0][2]
    shape = row_count, output_type.width
    if output_type.content == "key_values":
        shape = round_up(row_count), key_values.KeyValueLayout(output_type).row_bytes // 4
    output = np.full(shape, np.nan, np.float32)
    tensors = [(copy_before_guard_page(x), n) for _, x, n in [(None, output, row_count), *inputs]]
    workspace = np.full(kernel.workspace_bytes // 4, np.nan, np.float32)
    packed = kernel.pack_weights({k: np.float32(x) for k, x in (weights or {}).items()})
    resources = [x if x is None else copy_before_guard_page(x) for x in (packed, workspace, *table)]
    arguments = [0 if x is None else x.ctypes.data for x in resources] + [0]
    arguments += [n for x, count in tensors for n in (x.ctypes.data, count, round_up(count))]
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(arguments))
    prototype(engine.get_function_address("kernel"))(*arguments)
    return tensors[0][0]


def make_matrix(random, row_count, width, pattern="normal"):
    values = random.normal(size=(row_count, width))
    if pattern == "constant":  # Every product of a sum has the same sign and the largest size.
        values[:] = 3
    elif pattern == "outlier":
        values[:, 0] *= 1e3
    elif pattern == "zero rows":
        values[::2] = 0
    return np.float32(values * {"zeros": 0, "huge": 1e6, "tiny": 1e-6}.get(pattern, 1))


def as_input(array, rows=HISTORY):
    return TensorType(rows, array.shape[1]), array, len(array)


def normalize(x):
    x = x.astype(np.float64)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def silu(x):
    return x * (1 + np.tanh(x / 2)) / 2


def pad_rows(x, multiple):
    return np.pad(x, ((0, -len(x) % multiple), (0, 0)))


def assert_close(actual, expected, tolerance, scale=None):
    """Relative to `scale`, which by default is the largest expected magnitude."""
    scale = np.abs(expected).max() if scale is None else scale
    assert actual.shape == expected.shape
    assert (np.abs(actual - expected) <= tolerance * scale + 1e-12).all()


def compute_attention(queries, keys, values, heads, scale, bias=0):
    q, k, v = (x.astype(np.float64).reshape(len(x), heads, -1) for x in (queries, keys, values))
    logits = np.einsum("qhd,khd->hqk", q, k) * scale + bias
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return np.einsum("hqk,khd->qhd", weights, v).reshape(len(queries), -1)


@precisions
@pytest.mark.parametrize(("source_width", "width"), [(1, 3), (37, 19), (160, 64)])
@cases
@given(CASES)
def test_linear(isa, precision, source_width, width, case):
    random, (_, row_count, pattern) = np.random.default_rng(case[0]), case
    x = make_matrix(random, row_count, source_width, pattern)
    weight = make_matrix(random, width, source_width, pattern)
    weights = {"weight": weight, "bias": np.zeros(width)}
    actual = run_kernel(isa, ops.Linear(width=width), [as_input(x)], weights, precision)
    norms = np.outer(*(np.linalg.norm(np.float64(m), axis=1) for m in (x, weight)))
    assert_close(actual, np.float64(x) @ weight.T, TOLERANCES[precision] / 3, norms)


@precisions
@cases
@given(CASES)
def test_linear_with_normalization_and_every_epilogue_step(isa, precision, case):
    random, (_, row_count, pattern) = np.random.default_rng(case[0]), case
    x, multiplier = make_matrix(random, row_count, 21, pattern), make_matrix(random, row_count, 35)
    addend, (bias,), weight = (make_matrix(random, *s) for s in ((1, 35), (1, 35), (35, 21)))
    operator = ops.Linear(
        width=35, normalize=True, has_multiplier=True, has_addend=True, activation="silu"
    )
    inputs = [as_input(x), as_input(multiplier), as_input(addend, SINGLE_ROW)]
    actual = run_kernel(isa, operator, inputs, {"weight": weight, "bias": bias}, precision)
    expected = silu((normalize(x) @ weight.T + bias) * multiplier + addend)
    assert_close(actual, expected, TOLERANCES[precision], 15)


@pytest.mark.parametrize(("window", "stride"), [(3, 2), (5, 3)])
@cases
@given(CASES)
def test_convolution(isa, window, stride, case):
    random, (_, row_count, pattern) = np.random.default_rng(case[0]), case
    x, weight = make_matrix(random, row_count, 9, pattern), make_matrix(random, 17, window * 9)
    operator = ops.Linear(width=17, window=window, stride=stride)
    actual = run_kernel(isa, operator, [as_input(x)], {"weight": weight, "bias": np.zeros(17)})
    padded = np.pad(pad_rows(x, stride), ((window - stride, 0), (0, 0)))
    windows = np.array([padded[n : n + window].ravel() for n in range(0, row_count, stride)])
    assert_close(actual, windows @ weight.T, 1e-3)


@precisions
def test_widest_product_does_not_overflow(isa, precision):
    x = np.float32([[1], [-1]] * np.ones(ops.MAX_WIDTH))
    weights = {"weight": x, "bias": np.zeros(2)}
    actual = run_kernel(isa, ops.Linear(width=2), [as_input(x)], weights, precision)
    assert_close(actual, x @ x.T, 1e-2)
    assert 2 * (matmul.INT16_NORM + ops.MAX_WIDTH**0.5 / 2) < 2**15


@precisions
@pytest.mark.parametrize(("width", "group_rows", "subspaces"), [(23, 1, 1), (32, 8, 2), (15, 3, 3)])
@cases
@given(CASES)
def test_swiglu(isa, precision, width, group_rows, subspaces, case):
    random, (_, row_count, pattern) = np.random.default_rng(case[0]), case
    x, addend = (
        make_matrix(random, row_count, width, pattern),
        make_matrix(random, row_count, width),
    )
    operator = ops.SwiGLU(
        hidden_width=41, group_rows=group_rows, subspaces=subspaces, normalize=True, has_addend=True
    )
    inputs = [as_input(x), as_input(addend)]
    shapes = operator.get_weight_shapes([inputs[0][0]])
    weights = {role: random.normal(size=shape) / shape[-1] ** 0.5 for role, shape in shapes.items()}
    actual = run_kernel(isa, operator, inputs, weights, precision)
    blocks = pad_rows(normalize(x), group_rows).reshape(
        -1, group_rows, subspaces, width // subspaces
    )
    flat = blocks.transpose(2, 0, 1, 3).reshape(subspaces, len(blocks), -1)
    mixed = (silu(flat @ weights["gate"].mT) * (flat @ weights["value"].mT)) @ weights["out"].mT
    mixed = mixed.reshape(subspaces, len(blocks), group_rows, -1).transpose(1, 2, 0, 3)
    assert_close(actual, mixed.reshape(-1, width)[:row_count] + addend, TOLERANCES[precision])


@pytest.mark.parametrize("size", [3, 8])
@cases
@given(CASES)
def test_temporal_mixing(isa, size, case):
    random, (_, row_count, pattern) = np.random.default_rng(case[0]), case
    x, position = make_matrix(random, row_count, 19, pattern), make_matrix(random, size, size)
    gaps = np.float32(random.choice([0, 1e-5, 0.3, 60_000], (row_count, 1)))
    operator = ops.TemporalMixing(group_rows=size, min_distance=1e-4, normalize=True)
    weights = {"decay": [0.7, -0.3, 0.4], "position": position}
    actual = run_kernel(isa, operator, [as_input(x), as_input(gaps)], weights)
    times = pad_rows(np.float64(gaps), size).reshape(-1, size).cumsum(1)
    distances = np.maximum(np.abs(times[:, :, None] - times[:, None]), 1e-4)
    mixed = (0.7 * np.exp(-0.3 * distances**0.4) + position) @ pad_rows(normalize(x), size).reshape(
        -1, size, 19
    )
    assert_close(actual, mixed.reshape(-1, 19)[:row_count], 1e-4)


@pytest.mark.parametrize(("heads", "head_width"), [(3, 5), (2, 32)])
@cases
@given(CASES, ROW_COUNTS, st.sampled_from([0, 1, 4]))
def test_attention(isa, heads, head_width, case, query_count, sharpness):
    random, (_, key_count, pattern) = np.random.default_rng(case[0]), case
    width, scale = heads * head_width, head_width**-0.5
    queries = make_matrix(random, query_count, width) * np.float32(sharpness)
    keys, values = (make_matrix(random, key_count, width, x) for x in ("normal", pattern))
    ages = np.float32(random.choice([0, 2, 60_000], (key_count, 1)))
    slopes = make_matrix(random, 2, heads) * sharpness / 4
    packed = run_kernel(isa, ops.PackKeyValues(heads=heads), [as_input(keys), as_input(values)])
    packed_input = TensorType(HISTORY, width, "key_values", heads), packed, key_count
    inputs = [as_input(queries), packed_input, as_input(ages)]
    actual = run_kernel(isa, ops.Attention(scale=scale), inputs, {"slopes": slopes})
    bias = -slopes.T @ np.log1p([np.arange(key_count)[::-1], ages[:, 0]])
    expected = compute_attention(queries, keys, values, heads, scale, bias[:, None])
    assert_close(actual, expected, 4e-3, np.abs(values).max())
    assert attention.CHUNK_KEYS * attention.MAX_WEIGHT * key_values.MAX_VALUE < 2**31


def test_attention_selects_one_key_for_extreme_logits(isa):
    keys, values = np.float32(np.eye(20) * 1e6), make_matrix(np.random.default_rng(0), 20, 20)
    packed = run_kernel(isa, ops.PackKeyValues(heads=1), [as_input(keys), as_input(values)])
    inputs = [as_input(keys), (TensorType(HISTORY, 20, "key_values", 1), packed, 20)]
    assert_close(run_kernel(isa, ops.Attention(scale=1), inputs), values, 1e-3)


@pytest.mark.parametrize(("key_count", "heads"), [(3, 3), (8, 2), (11, 1)])
@cases
@given(CASES)
def test_folded_attention(isa, key_count, heads, case):
    random, (_, row_count, pattern) = np.random.default_rng(case[0]), case
    x, addend = make_matrix(random, row_count, 13, pattern), make_matrix(random, row_count, 21)
    keys, values = (make_matrix(random, key_count, 18) for _ in range(2))
    weights = {"query": make_matrix(random, 18, 13), "out": make_matrix(random, 21, 18)}
    operator = ops.FoldedAttention(
        width=21, heads=heads, scale=0.2, normalize=True, has_addend=True
    )
    tokens = [as_input(matrix, Rows("fixed", key_count)) for matrix in (keys, values)]
    actual = run_kernel(isa, operator, [as_input(x), *tokens, as_input(addend)], weights)
    attended = compute_attention(normalize(x) @ weights["query"].T, keys, values, heads, 0.2)
    assert_close(actual, attended @ weights["out"].T + addend, 1e-3)


@pytest.mark.parametrize(("width", "is_summed"), [(7, True), (83, True), (19, False)])
@cases
@given(CASES)
def test_embed(isa, width, is_summed, case):
    random, row_count = np.random.default_rng(case[0]), case[1]
    values = random.integers(-128, 128, (9, width), np.int8)
    scales = np.float32(random.choice([0, 1e-9, 0.01, 1e6], 9))
    indices = random.integers(9, size=(row_count, 3), dtype=np.int32)
    inputs = [(TensorType(HISTORY, 3, "indices"), indices, row_count)]
    actual = run_kernel(
        isa, ops.Embed(width=width, is_summed=is_summed), inputs, table=(values, scales)
    )
    vectors = (values * np.float64(scales[:, None]))[indices]
    assert_close(actual, vectors.sum(1) if is_summed else vectors.reshape(row_count, -1), 1e-6)


def compute_pair_products(x):
    fields = x.reshape(len(x), 3, 7)
    return (fields @ fields.mT)[:, *np.triu_indices(3, 1)]


ROW_OPERATORS = {
    ops.Elementwise(function="scale", factor=-2.5): lambda x: x * -2.5,
    ops.Elementwise(function="silu"): silu,
    ops.Elementwise(function="relu"): lambda x: np.maximum(x, 0),
    ops.Elementwise(function="sigmoid"): lambda x: (1 + np.tanh(x / 2)) / 2,
    ops.Normalize(): normalize,
    ops.Reduce(function="mean"): lambda x: x.mean(0, keepdims=True),
    ops.Reduce(function="count"): lambda x: np.array([[len(x)]]),
    ops.DotInteraction(field_width=7): compute_pair_products,
}


@pytest.mark.parametrize("operator", ROW_OPERATORS, ids=lambda x: getattr(x, "function", x.op))
@cases
@given(CASES)
def test_unary_float_operator(isa, operator, case):
    x = make_matrix(np.random.default_rng(case[0]), case[1], 21, case[2])
    assert_close(
        run_kernel(isa, operator, [as_input(x)]), ROW_OPERATORS[operator](np.float64(x)), 2e-4
    )


@cases
@given(CASES)
def test_binary_pooling_and_reshaping_operators(isa, case):
    random, (_, row_count, pattern) = np.random.default_rng(case[0]), case
    x, row = make_matrix(random, row_count, 21, pattern), make_matrix(random, 1, 21)
    single, column = as_input(row, SINGLE_ROW), np.abs(x[:, :1])
    for name, function in (("add", np.add), ("multiply", np.multiply)):
        actual = run_kernel(isa, ops.Elementwise(function=name), [single, as_input(x)])
        assert_close(actual, function(x, row), 0)
    actual = run_kernel(isa, ops.Elementwise(function="log1p"), [as_input(column)])
    assert_close(actual, np.log1p(column), 1e-5, 1)
    groups = pad_rows(column, 3).reshape(-1, 3)
    for name, expected in (("sum", groups.sum(1, keepdims=True)), ("last", groups[:, -1:])):
        actual = run_kernel(isa, ops.Pool(function=name, stride=3), [as_input(column)])
        assert_close(actual, expected, 1e-6)
    assert_close(run_kernel(isa, ops.SplitRow(row_count=3), [single]), row.reshape(3, 7), 0)
