"""Replacing some of one user's pages inside a transaction."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise

import orjson

from ccformer.features.arrays import Array
from ccformer.features.events import find_event_starts
from ccformer.store.backends.base import MAX_INT64, MIN_INT64, Transaction
from ccformer.store.events import pages as layout
from ccformer.store.events.pages import (
    Directory,
    Page,
    fetch_index_page,
    fetch_pages,
    find_position,
)

PageSelector = Callable[[list[Page]], list[bool]]


class PageEditor:
    """Reads the selected pages, and replaces them with the rows that `save` is given."""

    def __init__(self, transaction: Transaction, user: int, select: PageSelector) -> None:
        self.directory = Directory.unpack(transaction.get("directories", [user])[0])
        self._transaction, self._user = transaction, user
        self._puts = transaction.nested_puts["pages", user]

        pages = []
        for page, is_selected in zip(
            self.directory.pages, select(self.directory.pages), strict=True
        ):
            pages += self._expand_index_page(page) if is_selected and page.is_index else [page]
        self._open_pages: list[Page] = []
        self._other_pages: list[Page] = []
        for page, is_selected in zip(pages, select(pages), strict=True):
            is_open = is_selected and not page.is_index
            (self._open_pages if is_open else self._other_pages).append(page)

        numbers = [page.number for page in self._open_pages]
        self._blobs = fetch_pages(transaction, user, numbers + [-n for n in numbers])
        self.rows = b"".join(self._blobs[n] for n in numbers)
        self.metadata = [line for n in numbers for line in self._blobs[-n].splitlines()]

    def save(self, rows: Array, metadata: list[bytes]) -> None:
        """`rows` are merged, and each is within the range of an open page."""
        starts = [find_position(rows, page.get_start()) for page in self._open_pages[1:]]
        bounds = pairwise([0, *starts, len(rows)])
        pages = self._other_pages
        open_pages: Sequence[Page | None] = self._open_pages
        for old_page, (low, high) in zip(open_pages or [None], bounds, strict=True):
            if old_page and self._is_unchanged(old_page, rows[low:high], metadata[low:high]):
                pages.append(old_page)
                continue
            if old_page:
                self._puts[old_page.number] = self._puts[-old_page.number] = None
            pages += self._write_pages(rows[low:high], metadata[low:high])
        self.directory.pages = self._build_index_pages(sorted(pages, key=Page.get_start))
        self._transaction.puts["directories"][self._user] = self.directory.pack()

    def _is_unchanged(self, page: Page, rows: Array, metadata: list[bytes]) -> bool:
        has_same_rows = self._blobs[page.number] == rows.tobytes()
        return has_same_rows and self._blobs[-page.number] == b"\n".join(metadata)

    def _write_pages(self, rows: Array, metadata: list[bytes]) -> Iterator[Page]:
        starts = [*find_event_starts(rows).tolist(), len(rows)]
        for first, last in _split_evenly(len(starts) - 1, layout.PAGE_EVENTS):
            number, row_slice = self.directory.allocate_number(), slice(starts[first], starts[last])
            self._puts[number] = rows[row_slice].tobytes()
            self._puts[-number] = b"\n".join(metadata[row_slice])
            yield Page.from_rows(number, rows[row_slice])

    def _expand_index_page(self, index_page: Page) -> list[Page]:
        pages = fetch_index_page(self._transaction, self._user, index_page)
        self._puts[index_page.number] = None
        return pages

    def _build_index_pages(self, pages: list[Page]) -> list[Page]:
        """Group long runs of old pages into index pages, to keep the directory small."""
        result: list[Page] = []
        for is_index, group in groupby(pages[: -layout.RECENT_PAGES], lambda p: p.is_index):
            run = list(group)
            if is_index or len(run) < layout.INDEX_FANOUT // 4:
                result += run
                continue
            if (
                result
                and result[-1].event_count < layout.INDEX_FANOUT * layout.PAGE_EVENTS * 3 // 4
            ):
                run = self._expand_index_page(result.pop()) + run
            for first, last in _split_evenly(len(run), layout.INDEX_FANOUT):
                number = self.directory.allocate_number()
                self._puts[number] = orjson.dumps(run[first:last], default=list)
                result.append(Page.from_pages(number, run[first:last]))
        return result + pages[-layout.RECENT_PAGES :]


def select_by_time(sorted_times: Sequence[int]) -> PageSelector:
    """Select the pages that may contain an event at one of these times, or would receive one."""

    def select(pages: list[Page]) -> list[bool]:
        bounds = [MIN_INT64, *(page.first_time for page in pages[1:]), MAX_INT64]
        return [has_time_in(sorted_times, low, high) for low, high in pairwise(bounds)][
            : len(pages)
        ]

    return select


def has_time_in(sorted_times: Sequence[int], low: int, high: int) -> bool:
    index = bisect_left(sorted_times, low)
    return index < len(sorted_times) and sorted_times[index] <= high


def _split_evenly(count: int, max_size: int) -> Iterator[tuple[int, int]]:
    chunk_count = -(-count // max_size)
    return ((count * i // chunk_count, count * (i + 1) // chunk_count) for i in range(chunk_count))
