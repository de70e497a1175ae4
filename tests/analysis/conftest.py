import os
import shutil

import pytest

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        context = playwright.chromium.launch_persistent_context(
            tmp_path_factory.mktemp("profile"),
            executable_path=chromium,
            args=FLAGS.split(),
            chromium_sandbox=os.geteuid() != 0,  # false adds --no-sandbox, which root needs
            offline=True,
            permissions=["clipboard-read", "clipboard-write"],
            viewport={"width": 1200, "height": 500},  # Plots are drawn only once they near the window.
        )
        context.set_default_timeout(60_000)
        yield context
        context.close()


@pytest.fixture
def visit(browser, tmp_path):
    """Opens a page. The test fails if it asks for anything else, or logs anything."""
    page, problems, files = browser.new_page(), [], []
    own = ("data:", "blob:", tmp_path.as_uri())
    page.on("request", lambda asked: asked.url.startswith(own) or problems.append(asked.url))
    page.on("console", lambda message: problems.append(message.text))  # which is where a blocked request shows
    page.on("pageerror", lambda error: problems.append(str(error)))

    def load(html, fragment=""):
        files.append(tmp_path / f"page-{len(files)}.html")
        files[-1].write_text(html, encoding="utf-8")
        page.goto(files[-1].as_uri() + fragment)
        return page

    yield load
    page.close()
    assert not problems
