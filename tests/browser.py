"""Headless Chromium. Import a fixture: `from tests.browser import page  # noqa: F401`."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

OFFLINE_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


def find_chromium():
    found = (shutil.which(name) for name in ("chromium", "chromium-browser", "google-chrome"))
    path = next(filter(None, found), None)
    if path is None:
        if os.environ.get("CI"):
            pytest.fail("Chromium is not on PATH.")
        pytest.skip("Chromium is not on PATH.")
    return path


@contextmanager
def launch_chromium():
    executable = find_chromium()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=OFFLINE_ARGUMENTS)
        yield browser
        browser.close()


@pytest.fixture
def page():
    with launch_chromium() as browser:
        yield browser.new_page(viewport={"width": 1440, "height": 900})
