"""The ranking log: numbered chunks of JSON lines, of which the oldest are dropped.

For each chunk, the table `ranked` has its users' hashes, so finding a user reads only those.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import numpy as np
import orjson

from ccformer.features.ids import NO_ID, hash_id
from ccformer.store.backends.base import MAX_INT64, Backend, Transaction
from ccformer.store.documents import put_document, read_document, read_documents
from ccformer.store.types import Ranking, format_cursor, parse_cursor

CHUNK_RANKINGS = 64
_STEP_CHUNKS = 64

Line = tuple[int, bytes]
"""A ranking's user hash and JSON."""


def append_rankings(backend: Backend, rankings: Sequence[Ranking], max_rankings: int) -> None:
    lines = [
        (_hash_user(ranking), orjson.dumps(tuple(ranking), option=orjson.OPT_SERIALIZE_NUMPY))
        for ranking in rankings
    ]

    def append_lines(transaction: Transaction) -> None:
        # Reading the count first makes the commit conflict with an erasure on another shard.
        chunk_range, _ = read_documents(transaction, "rankings", "erasure_count")
        first, last = chunk_range or (0, 0)
        erased = transaction.find_erased(list({user for user, _ in lines}))
        pending = _read_chunk(transaction, last) + [line for line in lines if line[0] not in erased]
        for start in range(0, len(pending), CHUNK_RANKINGS):
            last += start > 0
            _put_chunk(transaction, last, pending[start : start + CHUNK_RANKINGS])
        # A limit that was lowered is reached over several calls.
        new_first = min(last + max_rankings // -CHUNK_RANKINGS, first + len(pending) + _STEP_CHUNKS)
        for number in range(first, new_first):
            _put_chunk(transaction, number, [])
            put_document(transaction, "rankings_trimmed", True)
        put_document(transaction, "rankings", (max(first, new_first), last))

    backend.write(append_lines)


def scan_rankings(backend: Backend) -> Iterator[list[Ranking]]:
    for chunks in backend.scan("rankings", _STEP_CHUNKS):
        yield [ranking for _, chunk in chunks for ranking in _parse_chunk(chunk)]


def is_trimmed(backend: Backend) -> bool:
    return bool(read_document(backend, "rankings_trimmed"))


def list_user_rankings(
    backend: Backend, users: Collection[int], cursor: str | None, limit: int
) -> tuple[list[Ranking], str | None]:
    end = parse_cursor(cursor, MAX_INT64)
    numbers = [number for number in _find_chunks(backend, users) if number <= end[0]][-limit - 2 :]
    matches = [
        ((number, index), ranking)
        for number, chunk in zip(numbers, backend.get("rankings", numbers), strict=True)
        for index, ranking in enumerate(r for r in _parse_chunk(chunk) if _hash_user(r) in users)
        if (number, index) < end
    ]
    next_cursor = format_cursor(matches[-limit][0]) if len(matches) > limit else None
    return [ranking for _, ranking in reversed(matches[-limit:])], next_cursor


def erase_users(backend: Backend, users: Collection[int]) -> None:
    numbers = _find_chunks(backend, users)
    for start in range(0, len(numbers), _STEP_CHUNKS):
        step = numbers[start : start + _STEP_CHUNKS]
        backend.write_bulk(partial(_delete_lines, step, lambda line: line[0] in users))


def delete_expired(backend: Backend, before: int) -> None:
    def delete_old_lines(numbers: list[int], transaction: Transaction) -> None:
        _delete_lines(numbers, lambda line: _parse_chunk(line[1])[0].time < before, transaction)
        put_document(transaction, "rankings_trimmed", True)

    # The log is nearly in time order, so the first step with nothing expired ends the search.
    for chunks in backend.scan("rankings", _STEP_CHUNKS):
        numbers = [n for n, chunk in chunks if any(r.time < before for r in _parse_chunk(chunk))]
        if not numbers:
            return
        backend.write_bulk(partial(delete_old_lines, numbers))


def build_user_index(chunk: bytes) -> bytes:
    """Return the `ranked` record of a chunk."""
    return np.array([_hash_user(ranking) for ranking in _parse_chunk(chunk)], np.int64).tobytes()


def _hash_user(ranking: Ranking) -> int:
    return hash_id(ranking.user_id) if ranking.user_id else NO_ID


def _find_chunks(backend: Backend, users: Collection[int]) -> list[int]:
    numbers, user_array = [], np.fromiter(users, np.int64)
    for records in backend.scan("ranked", 1024):
        keys, indexes = zip(*records, strict=True)
        is_match = np.isin(np.frombuffer(b"".join(indexes), np.int64), user_array)
        line_keys = np.repeat(keys, [len(index) // 8 for index in indexes])
        numbers += np.unique(line_keys[is_match]).tolist()
    return numbers


def _delete_lines(
    numbers: list[int], is_deleted: Callable[[Line], bool], transaction: Transaction
) -> None:
    transaction.allow_when_full = True
    transaction.prefetch({"ranked": numbers, "rankings": numbers})
    for number in numbers:
        lines = [line for line in _read_chunk(transaction, number) if not is_deleted(line)]
        _put_chunk(transaction, number, lines)


def _read_chunk(transaction: Transaction, number: int) -> list[Line]:
    (users,), (chunk,) = transaction.get("ranked", [number]), transaction.get("rankings", [number])
    if not users or not chunk:
        return []
    # The two can differ in length only after a concurrent write, and then the commit conflicts.
    return list(zip(np.frombuffer(users, np.int64).tolist(), chunk.splitlines(), strict=False))


def _put_chunk(transaction: Transaction, number: int, lines: list[Line]) -> None:
    users = np.array([user for user, _ in lines], np.int64)
    transaction.puts["ranked"][number] = users.tobytes() or None
    transaction.puts["rankings"][number] = b"\n".join(line for _, line in lines) or None


def _parse_chunk(chunk: bytes | None) -> list[Ranking]:
    return [Ranking._make(orjson.loads(line)) for line in (chunk or b"").splitlines()]
