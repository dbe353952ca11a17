"""Authorization: API keys or, without keys, Host and Origin checks against foreign web pages."""

import ipaddress
import re
import secrets
from collections.abc import Mapping
from functools import lru_cache

from starlette.exceptions import HTTPException

from ccformer.service.api.route_table import Scope
from ccformer.service.settings import ServerSettings

_HOST_AND_PORT = re.compile(r"\[?(.*?)\]?(?::\d*)?", re.DOTALL)
_REQUIRED_OPTIONS = {
    Scope.RANK: "--rank-key or --api-key",
    Scope.WRITE: "--write-key or --api-key",
    Scope.ADMIN: "--api-key",
}


class Authenticator:
    def __init__(self, settings: ServerSettings) -> None:
        self._keys = [
            (key.strip().encode(), scopes)  # A secret read from a file often ends in a newline.
            for key, scopes in (
                (settings.api_key, tuple(Scope)),
                (settings.rank_key, (Scope.RANK, Scope.METADATA)),
                (settings.write_key, (Scope.WRITE, Scope.METADATA)),
            )
            if key and key.strip()
        ]
        self._allowed_hosts = frozenset(
            map(str.lower, ("localhost", settings.host, *settings.allowed_hosts))
        )
        self._allows_any_host = settings.trust_network and not settings.allowed_hosts

    @property
    def has_keys(self) -> bool:
        return bool(self._keys)

    def check_access(self, scope: Scope, headers: Mapping[bytes, bytes]) -> None:
        if not self._keys:
            self._check_host_and_origin(headers)
        elif scope is not Scope.PUBLIC:
            self._check_key(scope, headers.get(b"authorization", b""))

    def _check_key(self, scope: Scope, authorization: bytes) -> None:
        scheme, _, token = authorization.partition(b" ")
        granted_scopes: tuple[Scope, ...] = ()
        for key, scopes in self._keys:
            if secrets.compare_digest(key, token):
                granted_scopes += scopes
        if not granted_scopes or scheme.lower() != b"bearer":
            message = "Send a valid API key in the header `Authorization: Bearer KEY`"
            raise HTTPException(401, message, {"www-authenticate": "Bearer"})
        if scope not in granted_scopes:
            raise HTTPException(403, f"This route requires the server's {_REQUIRED_OPTIONS[scope]}")

    def _check_host_and_origin(self, headers: Mapping[bytes, bytes]) -> None:
        host, origin = headers.get(b"host", b"localhost"), headers.get(b"origin")
        if not (self._allows_any_host or _is_allowed_host(host, self._allowed_hosts)):
            raise HTTPException(403, "Unknown Host: add it to --allowed-hosts, or set an API key")
        if origin is not None and origin.partition(b"://")[2] != host:
            raise HTTPException(403, "Cross-origin requests are not allowed without an API key")


@lru_cache(maxsize=16)
def _is_allowed_host(host: bytes, allowed_names: frozenset[str]) -> bool:
    """Every IP literal is allowed, because DNS rebinding needs a host name."""
    match = _HOST_AND_PORT.fullmatch(host.decode("latin-1").lower())
    assert match is not None
    try:
        ipaddress.ip_address(match[1])
    except ValueError:
        return match[1] in allowed_names
    return True
