"""Reading one user's events: a history for ranking, or the rows themselves in spans."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import orjson

from ccformer.features.arrays import Array, Ints, mark_run_starts
from ccformer.features.events import find_event_starts
from ccformer.features.history import History, HistoryRule
from ccformer.store.aliases import Alias
from ccformer.store.backends.base import MAX_INT64, Backend, Snapshot, StaleReadError, T
from ccformer.store.events.page_editor import has_time_in
from ccformer.store.events.pages import (
    IMPRESSION_BIT,
    Directory,
    Head,
    Page,
    Position,
    count_matching_events,
    fetch_index_page,
    fetch_pages,
    find_position,
    select_pages,
    unpack_rows,
)

EMPTY_HISTORY = History(np.empty(0, np.int64), np.empty(0, np.int64), np.empty((0, 0), np.bool_))
MAX_ACTED_PAGES = 256
"""Bounds the cost of `read_acted_items` for a user with a very long history."""

_MAX_READ_ATTEMPTS = 100
_EMPTY_HEAD = Head(b"")


class Span(NamedTuple):
    """Complete events in history order."""

    user_id: str
    rows: Array
    metadata: list[bytes]
    has_more: bool


class UserReader:
    """Reads from one snapshot of a user. Any method may raise StaleReadError."""

    def __init__(self, backend: Backend, user: int, snapshot: Snapshot) -> None:
        self.user, self.snapshot = user, snapshot
        self._backend = backend
        self._head = Head.unpack(snapshot.head) if snapshot.head else _EMPTY_HEAD
        self._directory = Directory.unpack(snapshot.directory)

    def read_history(
        self, rule: HistoryRule, action_names: Sequence[str], cutoff_time: int | None
    ) -> History:
        """Read the newest pages that fill the window, and count older events from summaries."""
        mask = rule.get_action_mask(action_names) | (IMPRESSION_BIT if rule.sees_ignored else 0)
        end_time = MAX_INT64 if cutoff_time is None else cutoff_time
        pages, numbers, missing_count = self._directory.pages.copy(), [], rule.length - 1
        older_count = count_matching_events(self._directory.expired, mask)
        while pages:
            page = pages.pop()
            visible_count = count_matching_events(page.mask_counts, mask)
            if not visible_count or page.first_time >= end_time:
                continue
            # The summary of a page with rows on both sides of the cutoff overstates its count.
            is_count_exact = page.last_time < end_time
            if is_count_exact and missing_count <= 0:
                older_count += visible_count
            elif page.is_index:
                pages += fetch_index_page(self._backend, self.user, page)
            else:
                numbers.append(page.number)
                missing_count -= visible_count * is_count_exact

        rows = self._read_rows(numbers[::-1])
        if older_count and missing_count > 0:
            visible_rows = rows[rule.mark_visible_rows(rows, action_names, cutoff_time)]
            total_count = older_count + len(find_event_starts(visible_rows))
            if rule.count_dropped_events(total_count) < older_count:
                older_count = 0  # The window extends into expired events.
        return rule.build_history(rows, action_names, cutoff_time, older_count)

    def read_acted_items(self, action_mask: int, cutoff_time: int | None) -> Ints:
        end_time = MAX_INT64 if cutoff_time is None else cutoff_time
        pages = self._select_pages(
            lambda p: p.first_time < end_time and count_matching_events(p.mask_counts, action_mask)
        )
        rows = self._read_rows([page.number for page in islice(pages, MAX_ACTED_PAGES)])
        is_match = rows["actions"] & action_mask != 0
        if cutoff_time is not None:
            is_match &= rows["time"] < cutoff_time
        items: Ints = rows["item"][is_match.nonzero()]  # Faster than a mask on a strided column.
        items.sort()  # np.unique is several times slower.
        return items[mark_run_starts(items)]

    def read_item_ids(self, positions: Sequence[Position]) -> list[str | None]:
        """Return the item id of the event at each position, or None if there is none."""
        times = sorted(time for time, _ in positions)
        pages = self._select_pages(lambda p: has_time_in(times, p.first_time, p.last_time))
        rows, metadata = self._read_rows_and_metadata([page.number for page in pages][::-1])
        return [
            orjson.loads(metadata[index])[0]
            if (index := find_position(rows, position)) < len(rows)
            and rows[index].item()[:2] == position
            else None
            for position in positions
        ]

    def find_event_times(self, start_time: int, end_time: int) -> list[int]:
        """Return, sorted, the time of each event that has a row in the inclusive range."""
        pages = self._select_pages(lambda p: p.first_time <= end_time and p.last_time >= start_time)
        event_times: set[int] = set()
        numbers = [page.number for page in pages]
        for start in range(0, len(numbers) + 1, MAX_ACTED_PAGES):
            self.snapshot.pages.clear()
            rows = self._read_rows(numbers[start : start + MAX_ACTED_PAGES])
            is_in_range = (rows["time"] >= start_time) & (rows["time"] <= end_time)
            event_times.update(rows["event_time"][is_in_range].tolist())
        return sorted(event_times)

    def read_span(self, position: Position, event_count: int, backward: bool) -> Span:
        """Read up to `event_count` events from `position` on or, if `backward`, before it."""

        def iterate_pages(pages: list[Page]) -> Iterator[Page]:
            index = bisect_left(pages, position, key=Page.get_start)
            for page in reversed(pages[:index]) if backward else pages[max(index - 1, 0) :]:
                if page.is_index:
                    yield from iterate_pages(fetch_index_page(self._backend, self.user, page))
                else:
                    yield page

        numbers: list[int] = []
        read_count = 0
        for page in iterate_pages(self._directory.pages):
            read_count += page.event_count if numbers else 0  # The first may be on the other side.
            numbers.append(page.number)
            if read_count > event_count:
                break
        rows, metadata = self._read_rows_and_metadata(numbers[::-1] if backward else numbers)

        starts = [*find_event_starts(rows).tolist(), len(rows)]
        total_count = len(starts) - 1
        index = bisect_left(starts, find_position(rows, position))
        low = max(index - event_count, 0) if backward else index
        high = index if backward else min(index + event_count, total_count)
        row_slice = slice(starts[low], starts[high])
        has_more = low > 0 if backward else high < total_count
        return Span(self._head.user_id.decode(), rows[row_slice], metadata[row_slice], has_more)

    def _select_pages(self, is_selected: Callable[[Page], object]) -> Iterator[Page]:
        return select_pages(self._backend, self.user, self._directory.pages, is_selected)

    def _read_rows(self, numbers: list[int]) -> Array:
        """Return the rows of these pages, followed by those of the head."""
        blobs = self.snapshot.pages
        if missing_numbers := [number for number in numbers if number not in blobs]:
            blobs |= fetch_pages(self._backend, self.user, missing_numbers)
        return unpack_rows([*map(blobs.__getitem__, numbers), self._head.rows])

    def _read_rows_and_metadata(self, numbers: list[int]) -> tuple[Array, list[bytes]]:
        blobs = self.snapshot.pages
        blobs |= fetch_pages(self._backend, self.user, numbers + [-number for number in numbers])
        metadata = b"\n".join([*(blobs[-number] for number in numbers), self._head.metadata])
        return self._read_rows(numbers), metadata.splitlines()


def read_with_retry(
    backend: Backend,
    user: int,
    read: Callable[[UserReader], T],
    event_count: int = 0,
    follow_alias: bool = True,
) -> T:
    """Call `read` on the user's newest snapshot, again if a page was replaced meanwhile."""
    for _ in range(_MAX_READ_ATTEMPTS):
        snapshot = backend.read_snapshot(user, event_count)
        if snapshot.alias and follow_alias:
            user = Alias.unpack(snapshot.alias).user
            continue
        try:
            return read(UserReader(backend, user, snapshot))
        except StaleReadError:
            continue
    raise StaleReadError
