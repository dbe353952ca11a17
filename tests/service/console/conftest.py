from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import pytest
from playwright.sync_api import sync_playwright

from ccformer.store import Event, open_store
from support.console import API_KEY, HOSTILE_USER_ID, MARKUP, launch_browser, open_console
from support.deployment import run_nginx, run_valkey


@pytest.fixture(scope="module")
def browser():
    """Module-scoped, because Playwright's event loop blocks `asyncio.run` in this thread."""
    with sync_playwright() as playwright:
        yield launch_browser(playwright)


@pytest.fixture(scope="module", params=["sqlite", "redis-replicas"])
def site(request, browser, new_home, serve, tmp_path_factory):
    """One server, or two replicas behind nginx. `open` opens its console in the browser."""
    with ExitStack() as stack:
        store_url = None
        if request.param == "redis-replicas":
            store_url = stack.enter_context(run_valkey(tmp_path_factory.mktemp("store")))
        home = new_home(store_url, with_dlrm=True)
        (home / "simulated").touch()
        store = stack.enter_context(open_store(home, store_url))
        store.put_items((f"i{n}", {"title": f"{MARKUP} {n}"}) for n in range(200))
        store.add_events([Event(HOSTILE_USER_ID, f"i{n}", n, ["like"] * (n < 2)) for n in range(5)])
        options = "--api-key", API_KEY, "--deadline-ms", 30_000
        servers = [
            stack.enter_context(serve(home, *options, store=store_url))
            for _ in range(2 if store_url else 1)
        ]
        for server in servers:
            server.client.headers["authorization"] = f"Bearer {API_KEY}"
        url = servers[0].url
        if store_url:
            proxy = run_nginx(tmp_path_factory.mktemp("nginx"), [server.url for server in servers])
            url = stack.enter_context(proxy)
        yield SimpleNamespace(
            home=home,
            store=store,
            server=servers[0],
            servers=servers,
            open=partial(open_console, browser, url),
        )
