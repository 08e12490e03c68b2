import os
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright

from harness.client import PATIENCE_S
from tests.server.modelless import modelless, write_files

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
# This list takes the place of Playwright's own, so it repeats what matters of that. The address bar's hidden pages
# would take more time than the page under test.
UNUSED = (
    "WebUIOmniboxPopup,WebUIOmniboxAimPopup,WebUIOmniboxFullPopup,InitialWebUI,WebUIReloadButton,PreloadTopChromeWebUI,"
    "SpareRendererForSitePerProcess,RenderDocument,PaintHolding,AvoidUnnecessaryBeforeUnloadCheckSync,HttpsUpgrades,"
    "DestroyProfileOnBrowserClose,Translate,MediaRouter,DialMediaRouteProvider,GlobalMediaControls,OptimizationHints"
)


@pytest.fixture(scope="package")
def browser():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if executable is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        flags = [*QUIET, "--disable-gpu", f"--disable-features={UNUSED}"]
        yield playwright.chromium.launch(executable_path=executable, args=flags)


@pytest.fixture(scope="package")
def tab(browser):
    """One for all the tests, since a new one takes longer than most of them."""
    return browser.new_context(permissions=["clipboard-read"], reduced_motion="reduce").new_page()


@pytest.fixture
def page(tab):
    """Fails its test if a script throws, or if the page's policy had to block something."""
    problems = []
    listeners = {
        "pageerror": lambda error: problems.append(error),
        "console": lambda line: "Content Security Policy" in line.text and problems.append(line.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 720})
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    for other in tab.context.pages[1:]:
        other.close()
    tab.evaluate("localStorage.clear(), sessionStorage.clear()")  # A later server may get the same port.
    tab.unroute_all(behavior="ignoreErrors")
    assert problems == []


@pytest.fixture
def serve(tmp_path):
    """Starts a server on the real store, over a folder named drive that holds these files."""
    with ExitStack() as stack:

        def serve(files, **settings):
            docs = [write_files(tmp_path / "drive", files)] if files else []
            return stack.enter_context(modelless(tmp_path / "index", *docs, **settings))

        yield serve
