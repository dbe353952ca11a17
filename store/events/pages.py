"""The stored layout of one user's events.

  head       the newest few rows, so that most writes change one small record
  pages      the other rows, in history order, as packed arrays
  directory  a summary of each page; the summaries of old pages are grouped in index pages

Each row has one line of JSON metadata with its strings, which ranking never reads.
Pages are immutable. A replacement gets a new number, so a reader needs no lock.
"""

import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import orjson

from ccformer.features.arrays import Array
from ccformer.features.events import ROW_DTYPE, find_event_starts
from ccformer.store.backends.base import MAX_INT64, MIN_INT64, Reader, Records, StaleReadError

HEAD_ROWS = 32
PAGE_EVENTS = 512
INDEX_FANOUT = 128
RECENT_PAGES = 16
"""The number of newest pages that are never moved into an index page."""

IMPRESSION_BIT = MIN_INT64
"""The one bit that no action uses. In an action mask, it stands for a row without actions."""

MaskCounts = Sequence[Sequence[int]]
"""Pairs of an action mask (the union of an event's action bits) and the number of such events."""
Position = tuple[int, int]
"""An event's time and item, by which a history is ordered."""

_HEAD_HEADER = struct.Struct("<qqII")


class Head(NamedTuple):
    user_id: bytes
    first_time: int = MAX_INT64
    """The time of the user's first event."""
    paged_until: int = MIN_INT64
    """No row in a page is later than this, and every row in the head is."""
    rows: bytes = b""
    metadata: bytes = b""

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        first_time, paged_until, id_size, rows_size = _HEAD_HEADER.unpack_from(packed)
        rows_start = _HEAD_HEADER.size + id_size
        rows_end = rows_start + rows_size
        user_id, rows = packed[_HEAD_HEADER.size : rows_start], packed[rows_start:rows_end]
        return cls(user_id, first_time, paged_until, rows, packed[rows_end:])

    def pack(self) -> bytes:
        sizes = len(self.user_id), len(self.rows)
        header = _HEAD_HEADER.pack(self.first_time, self.paged_until, *sizes)
        return b"".join((header, self.user_id, self.rows, self.metadata))

    @property
    def has_pages(self) -> bool:
        return self.paged_until != MIN_INT64


class Page(NamedTuple):
    """The summary of a page, or of an index page."""

    number: int
    """The key of its rows, or of an index page's summaries. Its metadata is under `-number`."""
    event_count: int
    first_time: int
    first_item: int
    last_time: int
    """The time of its latest row, which late feedback may put past the start of the next page."""
    mask_counts: MaskCounts
    is_index: bool = False

    @classmethod
    def from_rows(cls, number: int, rows: Array) -> Self:
        mask_counts = count_masks(rows)
        first_time, first_item = rows[0].item()[:2]
        event_count = sum(count for _, count in mask_counts)
        return cls(
            number, event_count, first_time, first_item, int(rows["time"].max()), mask_counts
        )

    @classmethod
    def from_pages(cls, number: int, pages: Sequence["Page"]) -> Self:
        mask_counts = sum_mask_counts(page.mask_counts for page in pages)
        event_count, last_time = sum(p.event_count for p in pages), max(p.last_time for p in pages)
        return cls(number, event_count, *pages[0].get_start(), last_time, mask_counts, True)

    def get_start(self) -> Position:
        return self.first_time, self.first_item


@dataclass
class Directory:
    pages: list[Page] = field(default_factory=list)
    """Oldest first."""
    expired: MaskCounts = ()
    """Events that retention removed. They still count toward the history window's steps."""
    last_number: int = 0

    @classmethod
    def unpack(cls, packed: bytes | None) -> Self:
        if packed is None:
            return cls()
        pages, expired, last_number = orjson.loads(packed)
        return cls(list(map(Page._make, pages)), expired, last_number)

    def pack(self) -> bytes:
        return orjson.dumps((self.pages, self.expired, self.last_number), default=list)

    def allocate_number(self) -> int:
        self.last_number += 1
        return self.last_number


def count_masks(rows: Array) -> MaskCounts:
    bits = np.where(rows["actions"] == 0, IMPRESSION_BIT, rows["actions"])
    return list(Counter(np.bitwise_or.reduceat(bits, find_event_starts(rows)).tolist()).items())


def sum_mask_counts(groups: Iterable[MaskCounts]) -> MaskCounts:
    total: Counter[int] = Counter()
    for mask_counts in groups:
        for mask, count in mask_counts:
            total[mask] += count
    return list(total.items())


def count_matching_events(mask_counts: MaskCounts, action_mask: int) -> int:
    total = 0
    for mask, count in mask_counts:
        if mask & action_mask:
            total += count
    return total


def unpack_rows(blobs: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(blobs), ROW_DTYPE)


def find_position(rows: Array, position: Position) -> int:
    """Return how many of one user's rows come before `position`."""
    time, item = position
    event_times = rows["event_time"]
    low, high = event_times.searchsorted(time), event_times.searchsorted(time, "right")
    return int(low + rows["item"][low:high].searchsorted(item))


def fetch_pages(reader: Reader, user: int, numbers: Sequence[int]) -> Records:
    blobs = reader.get_nested("pages", {user: numbers})[user] if numbers else {}
    if len(blobs) < len(numbers):
        raise StaleReadError
    return blobs


def fetch_index_page(reader: Reader, user: int, index_page: Page) -> list[Page]:
    packed = fetch_pages(reader, user, [index_page.number])[index_page.number]
    return list(map(Page._make, orjson.loads(packed)))


def select_pages(
    reader: Reader, user: int, pages: Sequence[Page], is_selected: Callable[[Page], object]
) -> Iterator[Page]:
    """Yield the selected data pages, newest first, descending into selected index pages."""
    for page in filter(is_selected, reversed(pages)):
        if page.is_index:
            yield from select_pages(reader, user, fetch_index_page(reader, user, page), is_selected)
        else:
            yield page
