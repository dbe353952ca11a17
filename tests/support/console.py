"""Opens the console in a real browser."""

import os
from contextlib import contextmanager

from playwright.sync_api import expect

from support.programs import require_program

API_KEY = "a-test-key"
MARKUP = "<img src=x onerror=alert(1)>"
HOSTILE_USER_ID = f"../{MARKUP}?#&"
PHONE_VIEWPORT = {"width": 375, "height": 667}

# These keep each browser's own background requests off the network.
_CHROMIUM_ARGUMENTS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
_FIREFOX_PREFERENCES = {"network.dns.disabled": True}


def launch_browser(playwright):
    """Launch Chromium, or Firefox if TEST_BROWSER=firefox. docs/console.md has its requirements."""
    expect.set_options(timeout=60_000)
    if os.environ.get("TEST_BROWSER") != "firefox":
        path = require_program("chromium")
        return playwright.chromium.launch(executable_path=path, args=_CHROMIUM_ARGUMENTS)
    # This channel drives an unmodified Firefox, over WebDriver BiDi.
    return playwright.firefox.launch(
        channel="moz-firefox",
        executable_path=require_program("firefox-esr"),
        firefox_user_prefs=_FIREFOX_PREFERENCES,
    )


@contextmanager
def open_console(browser, url, fragment="", api_key=API_KEY, **context_options):
    """Fails on a script error, a CSP violation, injected markup or a request to another host."""
    errors = []
    with browser.new_context(**context_options) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on(
            "console", lambda entry: "Failed to load" in entry.text or errors.append(entry.text)
        )
        page.on("request", lambda r: r.url.startswith((url, "data:")) or errors.append(r.url))
        page.goto(f"{url}/{fragment}")
        if api_key:
            sign_in(page, api_key)
        yield page
        assert page.locator("img").count() == 0
    assert errors == []


def sign_in(page, api_key):
    page.get_by_label("API key").fill(api_key)
    page.get_by_role("button", name="Continue").click()
