from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness.client import until
from harness.samples import pdf, pdf_text
from tests.server.page.steps import ask, give_key

SCRIPT = "<script>localStorage.setItem('ran', 'yes')</script>"
ACTIVE = {
    "page.html": f"<p>Some words.</p>{SCRIPT}",
    "picture.svg.xml": f'<svg xmlns="http://www.w3.org/2000/svg"><text y="20">Some words.</text>{SCRIPT}</svg>',
}


def wait_for_viewer(tab):
    until(lambda: tab.wait_for_timeout(20) or any(frame.url.startswith("chrome-extension:") for frame in tab.frames))


@pytest.mark.parametrize("key", [None, "k"])
def test_a_source_opens_its_pdf_at_its_page(page, serve, tmp_path, key):
    pdf(tmp_path / "a.pdf", [pdf_text("Nothing of note here."), pdf_text("The walrus eats clams.")])
    client = serve({"a.pdf": (tmp_path / "a.pdf").read_bytes()}, api_key=key, top_k=1)
    page.goto(client.url)
    if key:
        give_key(page, key)
    expect(page.locator("#documents")).to_contain_text("a.pdf")
    ask(page, "What does the walrus eat?")
    expect(page.locator(".place").first).to_contain_text("page 2")
    with page.context.expect_page() as opened:
        page.get_by_label("Open drive/a.pdf").first.click()
    opened.value.wait_for_url("**#page=2")
    wait_for_viewer(opened.value)
    if key:  # As other clients link to it.
        page.goto(f"{client.url}/#document={client.pipeline.documents()[0].document}&page=2")
        page.wait_for_url(lambda url: url.startswith("blob:") and url.endswith("#page=2"))
        wait_for_viewer(page)


@pytest.mark.parametrize("key", [None, "k"])
def test_an_html_or_svg_original_runs_no_script_on_the_pages_origin(page, serve, key):
    page.goto(serve(ACTIVE, api_key=key).url)
    if key:
        give_key(page, key)
    for name, content in ACTIVE.items():
        is_saved = key and name.endswith(".html")
        with page.expect_download() if is_saved else page.context.expect_page() as opened:
            page.get_by_role("link", name=name).click()
        if is_saved:
            assert (opened.value.suggested_filename, Path(opened.value.path()).read_text()) == (name, content)
        else:
            expect(opened.value.get_by_text("Some words.")).to_be_visible()
            assert opened.value.evaluate("origin == 'null' || document.contentType == 'text/plain'")
    assert page.evaluate("localStorage.getItem('ran')") is None


def test_a_document_that_was_removed_says_so_in_words(page, fake):
    fake.call("PUT", "/documents/a.txt", "Text.")
    page.goto(fake.url)
    ask(page, "a question")
    fake.call("DELETE", "/documents/a.txt")
    page.get_by_label("Open a.txt").click()
    expect(page.get_by_role("dialog")).to_contain_text("That document is no longer here.")
    assert len(page.context.pages) == 1
