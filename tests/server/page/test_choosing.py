import pytest
from playwright.sync_api import expect

from tests.server.page.steps import ask, button, clipped, give_key, tab_to

NAMES = ["hr/a.txt", "hr/pay/b.txt", "hr/pay/[c]*.txt", "hr/pay/cd.txt", "old/drive/hr/a.txt", "<b>it/e.txt"]
FILES = {name: f"The rent is {number} euros." for number, name in enumerate(NAMES)}


def tick(page, path):
    return page.get_by_label(f"Ask drive/{path}", exact=True)


def asked(page):
    """The files that the last question was put to."""
    ask(page, "What is the rent?")
    labels = page.locator("article").last.locator(".open").evaluate_all("(all) => all.map((link) => link.ariaLabel)")
    return {label.removeprefix("Open drive/") for label in labels}


@pytest.mark.parametrize("folders", [["*"], ["drive"]])
def test_only_the_ticked_folders_and_files_are_asked_and_the_chat_keeps_them(page, serve, folders):
    client = serve(FILES, top_k=10, keep=1, keys=[{"name": "a", "key": "k", "folders": folders, "write": True}])
    client.call("PUT", "/documents/drive/hr/new.txt", "The rent is 9 euros.", {"Authorization": "Bearer k"})
    page.goto(client.url)
    give_key(page, "k")
    tick(page, "hr/").check()
    assert asked(page) == {*NAMES[:4], "hr/new.txt"}
    tick(page, "hr/pay/cd.txt").uncheck()
    expect(tick(page, "hr/")).to_have_js_property("indeterminate", True)
    button(page, "New chat").click()
    expect(page.locator("#chosen")).to_have_text("All documents")
    page.reload()
    button(page, "What is the rent?").click()
    assert asked(page) == {*NAMES[:3], "hr/new.txt"}
    page.get_by_label("Ask all documents").click()
    assert len(asked(page)) == 7


def test_a_phone_chooses_with_the_keyboard_alone_and_a_choice_that_is_gone_asks_nothing_else(page, serve, tmp_path):
    client = serve(FILES | {f"many/{number}.txt": "Text." for number in range(20)}, top_k=10, keep=1)
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(client.url)
    expect(page.locator("#document-count")).to_have_text("26")
    for label in ("All documents", "<b>it", "Ask drive/<b>it/e.txt"):
        tab_to(page, label)
        page.keyboard.press("Space")
    assert clipped(page) == []
    tab_to(page, "Ask")
    page.keyboard.press("Space")
    expect(page.locator("#chosen")).to_have_text("Only e.txt")
    assert (asked(page), page.locator("b").count(), clipped(page)) == ({"<b>it/e.txt"}, 0, [])
    client.pipeline.remove(tmp_path / "drive/<b>it")
    assert asked(page) == set()
    expect(page.locator(".notes").last).to_contain_text("The chosen documents are no longer here.")
