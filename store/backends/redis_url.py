"""Parsing of store URLs. No message quotes the URL, which may contain a password."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

import redis
from redis.connection import parse_url

from ccformer.common.errors import UserError

SOCKET_TIMEOUT_SECONDS = 1.0

_SCHEME = re.compile(r"(rediss?)(?:\+(cluster|sentinel))?")
_PATHS = {
    "standalone": (r"(?:/(?P<db>[0-9]*))?/?", "a database number, as in redis://host:6379/0"),
    "cluster": (r"(?:/0?)?", "empty, because Redis Cluster has only database 0"),
    "sentinel": (
        r"/(?P<service>[^/]+)(?:/(?P<db>[0-9]*))?",
        "a service name and an optional database number, as in redis+sentinel://host:26379/main/0",
    ),
}


@dataclass(frozen=True)
class RedisUrl:
    mode: str
    """The `redis_mode` that INFO must report: standalone, cluster or sentinel."""
    location: str
    addresses: list[tuple[str, int]]
    service_name: str
    allow_volatile: bool
    sentinel_password: str | None = field(repr=False)
    options: dict[str, Any] = field(repr=False)
    """Keyword arguments for redis-py's clients, without the address."""


def parse_redis_url(url: str) -> RedisUrl:
    try:
        return _parse(url)
    except (ValueError, TypeError, redis.RedisError):
        raise UserError(
            "the store must be a URL like redis://[:password@]host:6379/0,"
            " redis+cluster://host:6379 or redis+sentinel://host:26379/service (rediss for TLS),"
            " with only known options, and with special characters in the password percent-encoded"
        ) from None


def _parse(url: str) -> RedisUrl:
    parts = urlsplit(url)
    credentials, separator, hosts = parts.netloc.rpartition("@")
    scheme = _SCHEME.fullmatch(parts.scheme)
    if "@" in parts.path + parts.query or parts.fragment or not (scheme or parts.scheme == "unix"):
        raise ValueError
    mode = (scheme and scheme[2]) or "standalone"
    addresses, path_fields = [], {}
    if scheme:
        for address in (urlsplit(f"//{host}") for host in hosts.split(",")):
            if not address.hostname or (mode == "standalone" and "," in hosts):
                raise ValueError
            default_port = 26379 if mode == "sentinel" else 6379
            addresses.append((address.hostname, address.port or default_port))
        pattern, description = _PATHS[mode]
        if not (path := re.fullmatch(pattern, parts.path)):
            raise UserError(f"the path of the store URL must be {description}")
        path_fields = path.groupdict()
        url = f"{scheme[1]}://{credentials}{separator}/{path_fields.get('db') or ''}?{parts.query}"

    options: dict[str, Any] = {
        "protocol": 2,
        "socket_timeout": SOCKET_TIMEOUT_SECONDS,
        "socket_connect_timeout": SOCKET_TIMEOUT_SECONDS,
        **parse_url(url),  # type: ignore[no-untyped-call]
    }
    allow_volatile = options.pop("allow_volatile", "false")
    sentinel_password = options.pop("sentinel_password", None) if mode == "sentinel" else None
    if allow_volatile not in ("true", "false") or (mode == "cluster" and options.pop("db", 0)):
        raise ValueError
    pool = redis.ConnectionPool(**options)
    pool.connection_class(**pool.connection_kwargs)  # Raises TypeError for an unknown option.
    if mode != "standalone" and options.pop("connection_class", None):
        options["ssl"] = True
    return RedisUrl(
        mode,
        f"{parts.scheme}://{hosts}{parts.path}",
        addresses,
        unquote(path_fields.get("service") or ""),
        allow_volatile == "true",
        sentinel_password,
        options,
    )
