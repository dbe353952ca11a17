"""Array type aliases, and run detection in sorted columns."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
TableRows = NDArray[np.int32]


def mark_run_starts(*columns: Array) -> Bools:
    """Mark each index at which any column differs from the previous index."""
    starts = np.zeros(len(columns[0]), dtype=np.bool_)
    starts[:1] = True
    for column in columns:
        starts[1:] |= column[1:] != column[:-1]
    return starts
