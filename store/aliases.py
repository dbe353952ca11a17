"""The links between merged users.

  aliases     source hash -> the target's hash and id. Erasure removes the id.
  merged_ids  target hash -> the hashes of its sources

A merge repoints the source's own sources, so a chain exists only while a merge is in progress.
"""

from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np

from ccformer.store.backends.base import Reader


class Alias(NamedTuple):
    user: int
    user_id: str
    """Empty after an erasure."""

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        return cls(int.from_bytes(packed[:8], "little", signed=True), packed[8:].decode())

    def pack(self) -> bytes:
        return self.user.to_bytes(8, "little", signed=True) + self.user_id.encode()


def resolve_aliases(reader: Reader, users: list[int]) -> dict[int, Alias]:
    """Return the final target of each of `users` that was merged."""
    aliases = {
        user: Alias.unpack(packed)
        for user, packed in zip(users, reader.get("aliases", users), strict=True)
        if packed
    }
    if not aliases:
        return aliases
    next_aliases = resolve_aliases(reader, list({alias.user for alias in aliases.values()}))
    return {user: next_aliases.get(alias.user, alias) for user, alias in aliases.items()}


def resolve_user(reader: Reader, user: int) -> int:
    alias = resolve_aliases(reader, [user]).get(user)
    return alias.user if alias else user


def read_sources(reader: Reader, targets: list[int]) -> set[int]:
    packed = b"".join(filter(None, reader.get("merged_ids", targets)))
    return set(np.frombuffer(packed, np.int64).tolist())


def find_linked_users(reader: Reader, users: Iterable[int]) -> set[int]:
    """Return `users` and every user that merges connect to them."""
    linked: set[int] = set()
    frontier = list(users)
    while frontier:
        linked.update(frontier)
        targets = {alias.user for alias in resolve_aliases(reader, frontier).values()}
        frontier = list((targets | read_sources(reader, frontier)) - linked)
    return linked
