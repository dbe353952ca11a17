"""Expands a log with one row per page into one row per shown item."""

import re
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ccformer.data.readers.columns import find_invalid_ids
from ccformer.data.readers.sql_table import TEXT, RowBatch, SqlTable, match_pattern, to_mask
from ccformer.features import values
from ccformer.features.arrays import Bools, Ints

MAX_BATCH_PAGES = 20_000

_LABEL_SUFFIX = r"-[01]$"


class PageItems(NamedTuple):
    page_indices: Ints
    item_ids: Any
    is_clicked: Bools


class PageParser:
    """Without `clicked_column`, each shown id ends in -1 if it was clicked and -0 if not."""

    def __init__(self, table: SqlTable, shown_column: str, clicked_column: str | None) -> None:
        self._shown_column, self._clicked_column = shown_column, clicked_column
        self._separator = "|"
        if not table.columns[shown_column].has_containers:
            separators = (s for s in "|,; " if table.has_cell(shown_column, f"'{s}' IN cell"))
            self._separator = next(separators, "|")

    def parse_pages(self, batch: RowBatch) -> PageItems:
        pages, ids = self._parse_lists(batch, self._shown_column)
        if not self._clicked_column:
            unlabeled_pages = np.unique(pages[~match_pattern(ids, f".{_LABEL_SUFFIX}")])
            message = "has an id that does not end in -0 or -1"
            batch.reject(unlabeled_pages, self._shown_column, message, "give --clicked-column")
            is_clicked = to_mask(pc.ends_with(ids, "1"))
            return PageItems(pages, pc.replace_substring_regex(ids, _LABEL_SUFFIX, ""), is_clicked)
        clicked_pages, clicked_ids = self._parse_lists(batch, self._clicked_column)
        # A clicked item gets one row, whether or not the shown list has it.
        pages, ids = np.append(clicked_pages, pages), pa.concat_arrays([clicked_ids, ids])
        codes = pc.dictionary_encode(ids).indices.to_numpy()
        first_indices = np.unique(pages * len(ids) + codes, return_index=True)[1]
        is_clicked = first_indices < len(clicked_ids)
        return PageItems(pages[first_indices], ids.take(first_indices), is_clicked)

    def _parse_lists(self, batch: RowBatch, column: str) -> tuple[Ints, Any]:
        parse = partial(_parse_id_list, separator=self._separator)
        lists = batch.parse_cells(column, batch.get_text(column), parse, pa.large_list(TEXT))
        pages, ids = pc.list_parent_indices(lists).to_numpy(), lists.flatten()
        message = "contains an invalid id: a placeholder, a rounded number or over 512 bytes"
        batch.reject(np.unique(pages[find_invalid_ids(ids)]), column, message)
        return pages, ids


def _parse_id_list(cell: str | None, separator: str) -> list[str]:
    ids = values.parse_list(cell, separator)
    # pandas writes a column of single clicked ids as floats, because most are missing.
    return [ids[0][:-2]] if ids == [cell] and re.fullmatch(r"\d+\.0", ids[0]) else ids
