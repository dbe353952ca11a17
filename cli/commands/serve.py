"""`ccformer serve`"""

from typing import Annotated

import typer

from ccformer.cli.options import DEFAULT_HOME, Home, StoreUrl, split_names
from ccformer.runtime.engine_options import Device, EngineName, Precision
from ccformer.service.settings import ServerSettings

app = typer.Typer()


def _build_option(
    variable: str, help_text: str, minimum: float | None = None, maximum: int | None = None
) -> object:
    return typer.Option(envvar=f"CCFORMER_{variable}", help=help_text, min=minimum, max=maximum)


@app.command()
def serve(
    home: Home = DEFAULT_HOME,
    store: StoreUrl = None,
    allow_volatile_store: Annotated[
        bool,
        _build_option("ALLOW_VOLATILE_STORE", "Accept a Redis that can lose acknowledged writes."),
    ] = False,
    host: Annotated[
        str, _build_option("HOST", "Any address but loopback needs a key or --trust-network.")
    ] = ServerSettings.host,
    port: Annotated[
        int, _build_option("PORT", "0 takes any free port.", 0, 65535)
    ] = ServerSettings.port,
    grpc_port: Annotated[
        int | None, _build_option("GRPC_PORT", "Also serve the /v2 routes over gRPC.", 0, 65535)
    ] = None,
    actions: Annotated[
        str | None,
        _build_option("ACTIONS", "Actions to accept besides the store's own: click,like"),
    ] = None,
    threads: Annotated[
        int | None,
        _build_option(
            "THREADS", "Inference threads in total. Default: one per allowed core.", 1, 1024
        ),
    ] = None,
    workers: Annotated[
        int | None, _build_option("WORKERS", "Worker processes. Default: one per thread.", 1, 256)
    ] = None,
    cache_mb: Annotated[
        int, _build_option("CACHE_MB", "Memory for encoded histories. 0 disables the cache.", 0)
    ] = ServerSettings.cache_mb,
    engine: Annotated[
        EngineName,
        _build_option("ENGINE", "auto selects the fastest that passes the parity check."),
    ] = "auto",
    precision: Annotated[
        Precision,
        _build_option("PRECISION", "auto selects the fastest that passes the parity check."),
    ] = "auto",
    device: Annotated[Device, _build_option("DEVICE", "Where models run.")] = "cpu",
    deadline_ms: Annotated[
        int, _build_option("DEADLINE_MS", "A ranking that cannot finish in time gets a 503.", 1)
    ] = ServerSettings.deadline_ms,
    api_key: Annotated[str | None, _build_option("API_KEY", "A key for every route.")] = None,
    rank_key: Annotated[
        str | None, _build_option("RANK_KEY", "A key that can only rank and recommend.")
    ] = None,
    write_key: Annotated[
        str | None,
        _build_option("WRITE_KEY", "A key that can only write events, items and user features."),
    ] = None,
    trust_network: Annotated[
        bool,
        _build_option(
            "TRUST_NETWORK", "A firewall or proxy restricts access, so no key is needed."
        ),
    ] = False,
    allowed_hosts: Annotated[
        str | None, _build_option("ALLOWED_HOSTS", "Host names to accept when there is no key.")
    ] = None,
    retention_days: Annotated[
        int | None,
        _build_option("RETENTION_DAYS", "Delete older events. Default: keep all.", 1, 36_500),
    ] = None,
    ranking_log: Annotated[
        int, _build_option("RANKING_LOG", "How many rankings the log keeps. 0 disables it.", 0)
    ] = ServerSettings.ranking_log,
    drain_seconds: Annotated[
        int,
        _build_option("DRAIN_SECONDS", "After SIGTERM, keep serving this long while unready.", 0),
    ] = ServerSettings.drain_seconds,
    log_requests: Annotated[
        bool, _build_option("LOG_REQUESTS", "Log a line for each request.")
    ] = True,
) -> None:
    """Serve the live models over HTTP, and accept events."""
    from ccformer import store as stores
    from ccformer.service.server import main as server

    server.serve(
        ServerSettings(
            home=home,
            store=stores.allow_volatile_store(store) if allow_volatile_store else store,
            host=host,
            port=port,
            grpc_port=grpc_port,
            actions=split_names(actions),
            threads=threads,
            workers=workers,
            cache_mb=cache_mb,
            engine=engine,
            precision=precision,
            device=device,
            deadline_ms=deadline_ms,
            api_key=api_key,
            rank_key=rank_key,
            write_key=write_key,
            trust_network=trust_network,
            allowed_hosts=split_names(allowed_hosts),
            retention_days=retention_days,
            ranking_log=ranking_log,
            drain_seconds=drain_seconds,
            log_requests=log_requests,
        )
    )
