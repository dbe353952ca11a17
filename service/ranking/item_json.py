"""The JSON of ranked items, without a Python object per item or number.

orjson formats the ids and the scores as two arrays, and a kernel interleaves their elements with
the keys.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import orjson
from numpy.typing import NDArray

from ccformer.features.arrays import Bools, Floats, Ints
from ccformer.features.jit import compile_kernel, declare_input, declare_output, inline_kernel

Bytes = NDArray[np.uint8]

_COMMA, _NEWLINE = b",\n"


def serialize_items(
    item_ids: Sequence[str], score: Floats, scores: Floats, known: Bools, tasks: tuple[str, ...]
) -> memoryview:
    """Return one RankedItem object per id, separated by commas."""
    item_count = len(item_ids)
    if len(known) != item_count:  # The kernel does not check bounds.
        raise ValueError(f"{item_count} item_ids do not match {len(known)} values of known")
    matrix = np.empty((item_count, 1 + len(tasks)), np.float32)
    matrix[:, 0], matrix[:, 1:] = score, scores
    numbers = orjson.dumps(matrix.ravel(), option=orjson.OPT_SERIALIZE_NUMPY)
    # Indented JSON has one element per line, and no raw line break inside a string.
    id_lines = orjson.dumps(item_ids, option=orjson.OPT_INDENT_2)
    literals, offsets = _build_literals(tasks)
    output = np.empty(len(id_lines) + len(numbers) + item_count * len(literals), np.uint8)
    length = _interleave_items(
        np.frombuffer(id_lines, np.uint8),
        np.frombuffer(numbers, np.uint8),
        np.ascontiguousarray(known),
        literals,
        offsets,
        output,
    )
    return output.data[:length]


@lru_cache(maxsize=64)
def _build_literals(tasks: tuple[str, ...]) -> tuple[Bytes, Ints]:
    """Return the text before the id and each number, then an item's two endings, with offsets."""
    task_keys = b",".join(orjson.dumps(task) + b":\n" for task in tasks)
    *prefixes, suffix = (b'{"item_id":\n,"score":\n,"scores":{' + task_keys).split(b"\n")
    literals = [*prefixes, suffix + b'},"known":false},', suffix + b'},"known":true},']
    return np.frombuffer(b"".join(literals), np.uint8), np.cumsum([0, *map(len, literals)])


@inline_kernel
def _copy_bytes(source: Bytes, start: int, stop: int, output: Bytes, length: int) -> int:
    # Unsigned indices need no check for a negative value, so the loop compiles to a block copy.
    for offset in range(stop - start):
        output[np.uint64(length + offset)] = source[np.uint64(start + offset)]
    return length + stop - start


@compile_kernel(
    declare_input(np.uint8),
    declare_input(np.uint8),
    declare_input(np.bool_),
    declare_input(np.uint8),
    declare_input(np.int64),
    declare_output(np.uint8),
)
def _interleave_items(
    id_lines: Bytes, numbers: Bytes, known: Bools, literals: Bytes, offsets: Ints, output: Bytes
) -> int:
    """Fill `output` and return its length. `id_lines` is `[\\n  "a",\\n  "b"\\n]`."""
    ending_index = len(offsets) - 3
    length, id_position, number_position = 0, 4, 1
    for item in range(len(known)):
        length = _copy_bytes(literals, offsets[0], offsets[1], output, length)
        while id_lines[id_position] != _NEWLINE:
            output[length] = id_lines[id_position]
            length, id_position = length + 1, id_position + 1
        if output[length - 1] == _COMMA:
            length -= 1
        id_position += 3
        for index in range(1, ending_index):
            length = _copy_bytes(literals, offsets[index], offsets[index + 1], output, length)
            while number_position < len(numbers) - 1 and numbers[number_position] != _COMMA:
                output[length] = numbers[number_position]
                length, number_position = length + 1, number_position + 1
            number_position += 1
        index = ending_index + 1 if known[item] else ending_index
        length = _copy_bytes(literals, offsets[index], offsets[index + 1], output, length)
    return max(length - 1, 0)  # Without the last comma.
