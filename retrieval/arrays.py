"""Array files in a version directory, and array helpers."""

import shutil
from pathlib import Path

import numpy as np

from ccformer.common import shared_arrays
from ccformer.features.arrays import Array, Ints
from ccformer.features.jit import compile_kernel, declare_input, declare_output

MISSING = -1

_PREFIX = "retrieval_"


def save_array(directory: Path, name: str, array: Array) -> None:
    np.save(directory / f"{_PREFIX}{name}.npy", array)


def load_array(directory: Path, name: str) -> Array:
    return shared_arrays.load_array(directory / f"{_PREFIX}{name}.npy")


def has_artifacts(directory: Path) -> bool:
    """An index without this array has other features, and `ccformer export` rebuilds it."""
    return (directory / f"{_PREFIX}ease_values.npy").exists()


def copy_artifacts(source_directory: Path, target_directory: Path) -> None:
    for path in source_directory.glob(f"{_PREFIX}*"):
        shutil.copyfile(path, target_directory / path.name)


def find_indices(sorted_keys: Ints, keys: Ints) -> Ints:
    """Return the index of each key in `sorted_keys`, or `MISSING`."""
    indices = np.zeros(len(keys), np.int64)
    _search_keys(np.ascontiguousarray(sorted_keys), np.ascontiguousarray(keys), indices)
    return indices


def select_top(scores: Array, count: int) -> Ints:
    """Return the indices of the `count` highest scores, highest first."""
    negated = -scores
    if count >= len(scores):
        return negated.argsort(kind="stable")
    indices = negated.argpartition(count)[:count]
    return indices[negated[indices].argsort(kind="stable")]


@compile_kernel(declare_input(np.int64), declare_input(np.int64), declare_output(np.int64))
def _search_keys(sorted_keys: Ints, keys: Ints, indices: Ints) -> None:
    """Advance all binary searches one level at a time, so that their cache misses overlap."""
    size = len(sorted_keys)
    while size > 1:
        half = size >> 1
        for position in range(len(keys)):
            indices[position] += half * (sorted_keys[indices[position] + half] <= keys[position])
        size -= half
    for position in range(len(keys)):
        if not size or sorted_keys[indices[position]] != keys[position]:
            indices[position] = MISSING
