"""The features of items and users.

A record is the JSON list [id, features, the time of each feature's last live write].
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, Literal

import orjson

from ccformer.common.errors import UserError
from ccformer.common.time_utils import get_current_time
from ccformer.features.ids import hash_id
from ccformer.features.spec import Record
from ccformer.features.values import format_value
from ccformer.store import item_changes
from ccformer.store.aliases import resolve_aliases
from ccformer.store.backends.base import MIN_INT64, Backend, Transaction
from ccformer.store.types import FeatureRecord, ImportCounts, format_cursor, parse_cursor

FeatureTableName = Literal["items", "users"]
Update = tuple[str, Record]

MAX_RECORD_BYTES = 1 << 20
_STEP_RECORDS = 1000
_SORT_BUFFER_RECORDS = 100_000
_EMPTY_RECORD = b"[null,{},{}]"


def unpack_record(packed: bytes) -> FeatureRecord:
    return FeatureRecord(*orjson.loads(packed)[:2])


def get_items(backend: Backend, items: Sequence[int]) -> list[FeatureRecord | None]:
    return [unpack_record(packed) if packed else None for packed in backend.get("items", items)]


def scan_records(backend: Backend, table: FeatureTableName) -> Iterator[list[FeatureRecord]]:
    for records in backend.scan(table, _STEP_RECORDS):
        yield [unpack_record(packed) for _, packed in records]


def list_items(
    backend: Backend, cursor: str | None, limit: int
) -> tuple[list[FeatureRecord], str | None]:
    chunks = backend.scan("items", limit + 1, start=parse_cursor(cursor, MIN_INT64)[0])
    records = list(islice((record for chunk in chunks for record in chunk), limit + 1))
    next_cursor = format_cursor((records[limit][0], 0)) if len(records) > limit else None
    return [unpack_record(packed) for _, packed in records[:limit]], next_cursor


def put_records(backend: Backend, table: FeatureTableName, updates: Iterable[Update]) -> None:
    backend.write(partial(_apply_updates, table, list(updates), None))


def import_records(
    backend: Backend, table: FeatureTableName, updates: Iterable[Update], as_of: int
) -> ImportCounts:
    stream, counts = iter(updates), ImportCounts()
    # Sorted by key, a transaction's records are adjacent in the database.
    while buffer := sorted(islice(stream, _SORT_BUFFER_RECORDS), key=lambda u: hash_id(u[0])):
        for start in range(0, len(buffer), _STEP_RECORDS):
            step = buffer[start : start + _STEP_RECORDS]
            counts += backend.write_bulk(partial(_apply_updates, table, step, as_of))
    return counts


def delete_items(items: list[int], transaction: Transaction) -> int:
    """Replace each item with a tombstone: the time of its deletion. Return how many existed."""
    transaction.allow_when_full = True
    transaction.prefetch({"items": items, "deleted_items": items})
    records, tombstones = transaction.get("items", items), transaction.get("deleted_items", items)
    changed_items = [
        item
        for item, record, tombstone in zip(items, records, tombstones, strict=True)
        if record or not tombstone
    ]
    for item in changed_items:
        transaction.puts["items"][item] = None
        transaction.puts["deleted_items"][item] = b"%d" % get_current_time()
    item_changes.record_changes(transaction, changed_items, [])
    return sum(map(bool, records))


def fill_user(user_id: str, source_record: bytes, transaction: Transaction) -> None:
    """Give a user those features of `source_record` that they have never had."""
    ((key, user_id),) = _resolve_users(transaction, [user_id])
    if transaction.find_erased([key]):
        return
    _, source_features, source_times = orjson.loads(source_record)
    _, features, write_times = orjson.loads(transaction.get("users", [key])[0] or _EMPTY_RECORD)
    names = [name for name in source_features if name not in features and name not in write_times]
    features |= {name: source_features[name] for name in names}
    write_times |= {name: source_times[name] for name in names if name in source_times}
    # A merge must be able to finish, so at the size limit the target keeps only its own features.
    if len(packed := orjson.dumps((user_id, features, write_times))) <= MAX_RECORD_BYTES:
        transaction.puts["users"][key] = packed


def _apply_updates(
    table: FeatureTableName, updates: Sequence[Update], as_of: int | None, transaction: Transaction
) -> ImportCounts:
    """`as_of` is None for a live write."""
    record_ids = [record_id for record_id, _ in updates]
    if table == "users":
        targets = _resolve_users(transaction, record_ids)
    else:
        targets = [(hash_id(record_id), record_id) for record_id in record_ids]
    keys = [key for key, _ in targets]
    tombstone_table: Literal["erased", "deleted_items"]
    tombstone_table = "erased" if table == "users" else "deleted_items"
    transaction.prefetch({table: keys, tombstone_table: keys})
    stored = dict(zip(keys, transaction.get(table, keys), strict=True))
    tombstones = dict(zip(keys, transaction.get(tombstone_table, keys), strict=True))

    write_time, changed_keys, created_ids, counts = get_current_time(), [], [], Counter[str]()
    for index, ((key, record_id), (_, update)) in enumerate(zip(targets, updates, strict=True)):
        if tombstone := tombstones[key]:
            if table == "users" or (as_of is not None and as_of < int(tombstone)):
                counts["skipped" if table == "users" else "conflicting"] += 1
                continue
            transaction.puts["deleted_items"][key] = None
        old_packed = stored[key]
        _, old_features, write_times = orjson.loads(old_packed or _EMPTY_RECORD)
        has_conflict = False
        if as_of is None:
            write_times |= dict.fromkeys(update, write_time)
        else:
            differing = {n: v for n, v in update.items() if _is_different(v, old_features.get(n))}
            update = {n: v for n, v in differing.items() if write_times.get(n, 0) <= as_of}
            has_conflict = len(update) < len(differing)
        features = {
            n: value for n, value in {**old_features, **update}.items() if value is not None
        }
        field = f"items.{index}.features" if table == "items" else "features"
        packed, is_changed = _pack_record((record_id, features, write_times), field), False
        if packed != old_packed:
            stored[key] = transaction.puts[table][key] = packed
            # Compared as JSON, because True == 1 in Python.
            is_changed = not old_packed or orjson.dumps(features) != orjson.dumps(old_features)
        if is_changed:
            changed_keys.append(key)
        if not old_packed and as_of is None:
            created_ids.append(record_id)
        counts["conflicting" if has_conflict else "added" if is_changed else "unchanged"] += 1
    if table == "items":
        item_changes.record_changes(transaction, changed_keys, created_ids)
    return ImportCounts(**counts)


def _resolve_users(transaction: Transaction, user_ids: list[str]) -> list[tuple[int, str]]:
    users = [hash_id(user_id) for user_id in user_ids]
    aliases = resolve_aliases(transaction, users)
    erased = transaction.find_erased(list(aliases))  # Their aliases have no target id.
    return [
        aliases[user] if user in aliases and user not in erased else (user, user_id)
        for user, user_id in zip(users, user_ids, strict=True)
    ]


def _is_different(imported_value: object, stored_value: object) -> bool:
    """An empty cell changes nothing, and neither does a file's spelling of the stored value."""
    text = format_value(imported_value)
    return bool(text) and (stored_value is None or text != format_value(stored_value))


def _pack_record(record: tuple[str, Any, Any], field: str) -> bytes:
    try:
        packed = orjson.dumps(record)
    except orjson.JSONEncodeError as error:
        raise UserError(f"the features of {record[0]!r} cannot be stored: {error}", field) from None
    if len(packed) > MAX_RECORD_BYTES:
        message = f"the features of {record[0]!r} take {len(packed)} bytes, above the limit of 1 MB"
        raise UserError(message, field)
    return packed
