"""Erasing a user, with all ids that were merged with theirs."""

from functools import partial

from ccformer.common.time_utils import SECOND, get_current_time
from ccformer.store import ranking_log
from ccformer.store.aliases import Alias, find_linked_users
from ccformer.store.backends.base import Backend, Transaction
from ccformer.store.documents import read_documents, update_document
from ccformer.store.events.deletion import clear_events
from ccformer.store.merging import complete_merge, read_pending_merge


def erase_user(backend: Backend, user: int) -> set[int]:
    """Return the erased hashes. The links between them stay, so that a retry finds them all."""
    erased: set[int] = set()
    # A merge that begins before the count changes is seen by the next pass, and a later one fails.
    while True:
        merge = read_pending_merge(backend)
        users = find_linked_users(backend, [user])
        is_merging = merge is not None and not users.isdisjoint(merge[:2])
        if merge and is_merging:
            users = find_linked_users(backend, (merge.source, merge.target))
        if not users - erased:
            break
        backend.write(partial(_erase_records, list(users - erased)))
        _increment_erasure_count(backend)
        erased |= users
    if merge and is_merging:
        complete_merge(backend, merge)
    ranking_log.erase_users(backend, erased)
    _increment_erasure_count(backend)  # A purge that has started may have missed the ranking log.
    purge_erased_data(backend)
    return erased


def purge_erased_data(backend: Backend) -> None:
    """Have the backend rewrite its files, if there has been an erasure since it last did."""
    erasure_count, last_purge = read_documents(backend, "erasure_count", "last_purge")
    purged_count, purge_time = last_purge or (0, 0)
    current_time = get_current_time()
    if (erasure_count or 0) > purged_count and backend.purge_deleted_data(
        abs(current_time - purge_time) / SECOND
    ):
        update_document(
            backend, "last_purge", lambda _: (erasure_count, current_time), allow_when_full=True
        )


def _erase_records(users: list[int], transaction: Transaction) -> None:
    transaction.allow_when_full = True
    for user, alias in zip(users, transaction.get("aliases", users), strict=True):
        clear_events(transaction, user)
        transaction.puts["users"][user] = None
        transaction.puts["erased"][user] = b"1"
        if alias:
            transaction.puts["aliases"][user] = Alias.unpack(alias)._replace(user_id="").pack()


def _increment_erasure_count(backend: Backend) -> None:
    update_document(backend, "erasure_count", lambda count: (count or 0) + 1, allow_when_full=True)
