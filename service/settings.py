"""A server's configuration. `ccformer serve --help` explains each field."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ccformer.runtime.engine_options import Device, EngineName, Precision


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    home: Path
    store: str | None = field(default=None, repr=False)
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
    actions: Sequence[str] = ()

    threads: int | None = None
    workers: int | None = None
    cache_mb: int = 512
    engine: EngineName = "auto"
    precision: Precision = "auto"
    device: Device = "cpu"
    deadline_ms: int = 500

    api_key: str | None = field(default=None, repr=False)
    rank_key: str | None = field(default=None, repr=False)
    write_key: str | None = field(default=None, repr=False)
    trust_network: bool = False
    allowed_hosts: Sequence[str] = ()

    retention_days: int | None = None
    ranking_log: int = 1_000_000
    drain_seconds: int = 0
    log_requests: bool = True
