"""The change feed of the item catalog: the items that each revision changed."""

from collections.abc import Sequence

import numpy as np

from ccformer.common.time_utils import get_current_time
from ccformer.features.arrays import Ints
from ccformer.store.backends.base import Backend, Transaction
from ccformer.store.documents import put_document, read_document

RETAINED_REVISIONS = 4096
MAX_CHANGED_ITEMS = 200_000
MAX_NEWEST_ITEMS = 1000
_READ_BATCH_SIZE = 64
_GENERATION_STRIDE = 1 << 40


def qualify_revision(stored_revision: int | bytes | None, generation: int) -> int:
    """Stored revisions repeat after Redis loses writes. With the generation added they do not."""
    return generation * _GENERATION_STRIDE + int(stored_revision or 0)


def record_changes(transaction: Transaction, items: list[int], created_ids: Sequence[str]) -> None:
    if items:
        revision = (read_document(transaction, "revision") or 0) + 1
        put_document(transaction, "revision", revision)
        transaction.puts["changes"][revision] = np.array(items, np.int64).tobytes()
        transaction.puts["changes"][revision - RETAINED_REVISIONS] = None
    if created_ids:
        newest_items = dict.fromkeys(reversed(created_ids), get_current_time())
        for item_id, created_time in read_document(transaction, "newest_items") or ():
            newest_items.setdefault(item_id, created_time)
        put_document(transaction, "newest_items", [*newest_items.items()][:MAX_NEWEST_ITEMS])


def list_changed_items(backend: Backend, since: int) -> tuple[int, Ints | None]:
    generation = backend.generation
    last = read_document(backend, "revision") or 0
    revision = qualify_revision(last, generation)
    if not 0 <= revision - since <= min(RETAINED_REVISIONS, last):
        return revision, None
    hashes = bytearray()
    for start in range(last - (revision - since) + 1, last + 1, _READ_BATCH_SIZE):
        keys = list(range(start, min(start + _READ_BATCH_SIZE, last + 1)))
        for packed in backend.get("changes", keys):
            if packed is None or len(hashes) + len(packed) > 8 * MAX_CHANGED_ITEMS:
                return revision, None
            hashes += packed
    return revision, np.unique(np.frombuffer(hashes, np.int64))
