"""Merging one user into another.

A merge is first recorded as the store's single pending merge, which serializes merges across
shards. Its steps are idempotent, so any process can complete it after a crash.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import orjson

from ccformer.common.errors import UserError
from ccformer.features.ids import hash_id
from ccformer.store import feature_records
from ccformer.store.aliases import Alias, read_sources, resolve_aliases
from ccformer.store.backends.base import MAX_INT64, MIN_INT64, Backend, Reader, Transaction
from ccformer.store.documents import FORMAT_VERSION, put_document, read_document
from ccformer.store.events import bulk
from ccformer.store.events.deletion import clear_events
from ccformer.store.types import MergeConflictError

MAX_MERGED_IDS = 10_000
_PENDING_KEY = 0


class PendingMerge(NamedTuple):
    source: int
    target: int
    target_id: str


def merge_users(backend: Backend, source_user_id: str, target_user_id: str) -> bool:
    while True:
        result = backend.write(partial(_begin_merge, source_user_id, target_user_id))
        if isinstance(result, bool):
            return result
        merge, is_own_merge = result
        complete_merge(backend, merge)
        if is_own_merge:
            return True


def read_pending_merge(reader: Reader) -> PendingMerge | None:
    (packed,) = reader.get("merges", [_PENDING_KEY])
    return PendingMerge(*orjson.loads(packed)) if packed else None


def complete_merge(backend: Backend, merge: PendingMerge) -> None:
    # Copying before the link means that a read under either id never misses an event.
    copied_state = _copy_user(backend, merge, None)
    backend.write(partial(_link_users, merge))
    _copy_user(backend, merge, copied_state)
    bulk.delete_events(backend, [merge.source], MIN_INT64, MAX_INT64)
    backend.write(partial(_clear_source, merge))
    backend.write(partial(_end_merge, merge))


def _begin_merge(
    source_user_id: str, target_user_id: str, transaction: Transaction
) -> bool | tuple[PendingMerge, bool]:
    """Return the outcome, or else the pending merge and whether this call recorded it."""
    # Both counts make the commit conflict with a merge or erasure that ran on other shards.
    merge_count = read_document(transaction, "merge_count") or 0
    read_document(transaction, "erasure_count")
    if pending_merge := read_pending_merge(transaction):
        return pending_merge, False
    source, target = hash_id(source_user_id), Alias(hash_id(target_user_id), target_user_id)
    aliases = resolve_aliases(transaction, [source, target.user])
    target = aliases.get(target.user, target)
    if transaction.find_erased([source, target.user]):
        return False
    if target.user == (aliases[source].user if source in aliases else source):
        return True
    if source in aliases:
        message = "source_user_id is already merged into another user: give the visitor a new id"
        raise MergeConflictError(message, "source_user_id")
    if len(read_sources(transaction, [source, target.user])) >= MAX_MERGED_IDS:
        message = f"at most {MAX_MERGED_IDS} ids can be merged into one user"
        raise UserError(message, "target_user_id")
    merge = PendingMerge(source, *target)
    transaction.puts["merges"][_PENDING_KEY] = orjson.dumps(tuple(merge))
    put_document(transaction, "merge_count", merge_count + 1)
    put_document(transaction, "format", FORMAT_VERSION)
    return merge, True


def _copy_user(backend: Backend, merge: PendingMerge, copied_state: object) -> object:
    """Copy the source's data unless it still equals `copied_state`. Return its state."""
    snapshot = backend.read_snapshot(merge.source)
    state = snapshot.head, snapshot.directory, snapshot.record
    if state != copied_state:
        bulk.copy_events(backend, merge.source, merge.target_id)
        if snapshot.record:
            backend.write(partial(feature_records.fill_user, merge.target_id, snapshot.record))
    return state


def _link_users(merge: PendingMerge, transaction: Transaction) -> None:
    """From this commit on, writes under the source's id go to the target."""
    transaction.allow_when_full = True  # An erasure completes the merge of its users.
    sources = [merge.source, *read_sources(transaction, [merge.source])]
    all_sources = sorted(read_sources(transaction, [merge.target]).union(sources))
    transaction.puts["merged_ids"][merge.target] = np.array(all_sources, np.int64).tobytes()
    erased = transaction.find_erased(sources)
    for source in sources:
        alias = Alias(merge.target, "" if source in erased else merge.target_id)
        transaction.puts["aliases"][source] = alias.pack()


def _clear_source(merge: PendingMerge, transaction: Transaction) -> None:
    transaction.allow_when_full = True
    clear_events(transaction, merge.source)
    transaction.puts["users"][merge.source] = transaction.puts["merged_ids"][merge.source] = None


def _end_merge(merge: PendingMerge, transaction: Transaction) -> None:
    transaction.allow_when_full = True
    if read_pending_merge(transaction) == merge:
        transaction.puts["merges"][_PENDING_KEY] = None
