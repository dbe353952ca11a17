"""Small named JSON values."""

from collections.abc import Callable
from typing import Any

import orjson

from ccformer.features.ids import hash_id
from ccformer.store.backends.base import Backend, Reader, Transaction

FORMAT_VERSION = 2
"""Format 2 adds merged users. A format 1 store is marked as format 2 at its first merge."""


def read_documents(reader: Reader, *names: str) -> list[Any]:
    values = reader.get("documents", [hash_id(name) for name in names])
    return [packed and orjson.loads(packed) for packed in values]


def read_document(reader: Reader, name: str) -> Any:
    return read_documents(reader, name)[0]


def put_document(transaction: Transaction, name: str, value: Any) -> None:
    transaction.puts["documents"][hash_id(name)] = None if value is None else orjson.dumps(value)


def update_document(
    backend: Backend, name: str, update: Callable[[Any], Any], allow_when_full: bool = False
) -> Any:
    def apply_update(transaction: Transaction) -> Any:
        transaction.allow_when_full = allow_when_full
        value = update(read_document(transaction, name))
        put_document(transaction, name, value)
        return value

    return backend.write(apply_update)
