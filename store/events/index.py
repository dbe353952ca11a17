"""The index by which a new row finds the event that it joins, once that event is in a page.

Rows join by a tag: their request, or their time. A link maps an item and a tag to the time of the
event. A row at its event's own time needs no link by time, since pages are in time order.
"""

from collections.abc import Mapping
from typing import TypeVar

from ccformer.features.arrays import Array
from ccformer.features.ids import NO_ID
from ccformer.store.backends.base import Records, Transaction
from ccformer.store.events.pages import Head

IntOrArray = TypeVar("IntOrArray", int, Array)


def add_links(transaction: Transaction, user: int, rows: Array) -> None:
    if links := _build_links(rows):
        transaction.nested_puts["links", user].update(links)


def remove_links(transaction: Transaction, user: int, rows: Array) -> None:
    if links := _build_links(rows):
        transaction.nested_puts["links", user].update(dict.fromkeys(links))


def find_linked_times(
    transaction: Transaction,
    rows: Array,
    row_ranges: Mapping[int, tuple[int, int]],
    heads: Mapping[int, Head],
) -> dict[int, list[int]]:
    """Return, for each user, the times of the paged events that their `rows` link to."""
    tags_by_user = {}
    for user, (low, high) in row_ranges.items():
        if not heads[user].has_pages:
            continue
        tags, paged_until = {}, heads[user].paged_until
        for _, item, time, request, _ in rows[low:high].tolist():
            if request != NO_ID:
                tags[_wrap_int64(_compute_key(item, request))] = request
            if time <= paged_until:
                tags[_wrap_int64(_compute_key(item, time))] = time
        if tags:
            tags_by_user[user] = tags
    if not tags_by_user:
        return {}
    keys = {user: list(tags) for user, tags in tags_by_user.items()}
    return {
        user: [
            int.from_bytes(value, "little", signed=True) ^ tags_by_user[user][key]
            for key, value in links.items()
        ]
        for user, links in transaction.get_nested("links", keys).items()
    }


def _build_links(rows: Array) -> Records:
    links: Records = {}
    for tag, unlinked_value in (("request", NO_ID), ("time", rows["event_time"])):
        if len(linked := rows[rows[tag] != unlinked_value]):
            # Masked with the tag, so that a link reveals nothing without its row.
            times = (linked["event_time"] ^ linked[tag]).view("V8").tolist()
            keys = _compute_key(linked["item"], linked[tag]).tolist()
            links.update(zip(keys, times, strict=True))
    return links


def _compute_key(item: IntOrArray, tag: IntOrArray) -> IntOrArray:
    """The links of one request have nearby keys, so writing them changes few b-tree pages."""
    key: IntOrArray = tag * 0x2545F4914F6CDD1D + (item >> 16)
    return key


def _wrap_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
