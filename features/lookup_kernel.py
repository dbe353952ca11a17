"""The kernel that maps tokens to feature ids. One record costs it a few microseconds."""

import numpy as np

from ccformer.features.arrays import Ints, TableRows
from ccformer.features.history_kernels import NO_DATE
from ccformer.features.jit import INT, compile_kernel, declare_input, declare_output, inline_kernel
from ccformer.features.spec import NO_TOKEN
from ccformer.features.vocabulary import POOLED, UNSEEN

PADDING_ROW = 0

# What a field does with the rows of its tokens.
KEEP_POSITIONS, COMPACT, SORT_DESCENDING, COPY_DATE = range(4)
FIELD_RULES = {"words": COMPACT, "list": SORT_DESCENDING, "date": COPY_DATE}


@inline_kernel
def _lookup_row(keys: Ints, rows: TableRows, key: int) -> int:
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) >> 1
        if keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    return int(rows[low]) if low < len(keys) and keys[low] == key else UNSEEN


@compile_kernel(
    declare_input(np.int64, 2),
    declare_input(np.int64, 2),
    declare_input(np.int64),
    declare_input(np.int32),
    INT,
    INT,
    declare_output(np.int32, 2),
)
def write_feature_ids(
    tokens: Ints,
    fields: Ints,
    keys: Ints,
    rows: TableRows,
    first_pool_row: int,
    pool_row_count: int,
    feature_ids: TableRows,
) -> None:
    """A row of `fields` is (rule, first token, end token, first column, end column, salt, unknown
    row). `keys` and `rows` are the vocabulary's."""
    for record in range(len(tokens)):
        for field in range(len(fields)):
            rule, first_token, end_token = fields[field, 0], fields[field, 1], fields[field, 2]
            first_column, end_column = fields[field, 3], fields[field, 4]
            if rule == COPY_DATE:
                minutes = min(max(tokens[record, first_token], NO_DATE), -NO_DATE - 1)
                feature_ids[record, first_column] = minutes
                continue
            for column in range(first_column, end_column):
                feature_ids[record, column] = PADDING_ROW
            next_column = first_column
            for index in range(first_token, end_token):
                token = tokens[record, index]
                if token == NO_TOKEN or next_column == end_column:
                    continue
                row = _lookup_row(keys, rows, token ^ fields[field, 5])
                if row == UNSEEN:
                    continue
                if row == POOLED and pool_row_count:
                    # The two halves of a 64-bit hash are independent hashes of the id.
                    for half in range(2):
                        offset = (token >> 32 * half & 0xFFFFFFFF) % pool_row_count
                        feature_ids[record, half] = first_pool_row + offset
                elif rule == KEEP_POSITIONS:
                    feature_ids[record, first_column + index - first_token] = row
                else:
                    column, next_column = next_column, next_column + 1
                    while (
                        rule == SORT_DESCENDING
                        and column > first_column
                        and feature_ids[record, column - 1] < row
                    ):
                        feature_ids[record, column] = feature_ids[record, column - 1]
                        column -= 1
                    feature_ids[record, column] = row
            if feature_ids[record, first_column] == PADDING_ROW:
                is_missing, unknown_row = tokens[record, first_token] == NO_TOKEN, fields[field, 6]
                feature_ids[record, first_column] = unknown_row if is_missing else -unknown_row
