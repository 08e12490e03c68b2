import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from harness.client import PATIENCE_S
from tests.server.page.steps import ask, button, clipped, give_key, tab_to

FILES = {
    "NDAs/<i>acme.txt": "The law of <b>Ohio</b> governs it.",
    "NDAs/bolt.md": "Both sides keep secrets.",
    "hr/leave.md": "The law of Peru governs it.",
}


def reader(asked):
    if "Answer briefly" in asked:
        return {"answer": "Yes" if "secrets" in asked else "No"}
    return {"answer": "<b>Ohio</b>" if "Ohio" in asked else None}


def press(page, label, typed=None):
    tab_to(page, label)
    page.keyboard.type(typed) if typed else page.keyboard.press("Space")


@pytest.mark.parametrize("width", [320, 1280])
def test_the_keyboard_alone_chooses_fills_a_grid_opens_a_cell_and_downloads(page, serve, width):
    client = serve(FILES, api_key="k")
    client.parrot.fill = reader
    page.set_viewport_size({"width": width, "height": 640})
    page.goto(client.url)
    give_key(page, "k")
    expect(page.locator("#document-count")).to_have_text("3")
    for label in ("All documents", "Ask drive/NDAs/", "Extract"):
        press(page, label)
    press(page, "Column's question", "Which law governs it?")
    press(page, "Column's name", "law")
    press(page, "Add column")
    page.keyboard.type("Is it confidential?")
    press(page, "Column's type", "y")
    press(page, "Fill in")
    expect(page.locator("#extract-progress")).to_have_text("Read 2 of 2 documents.")
    assert sorted(row.locator("th, td").all_inner_texts() for row in page.locator("#grid tr").all()) == [
        ["Document", "law", "Is it confidential?"],
        ["NDAs/<i>acme.txt", "<b>Ohio</b>", "No"],
        ["NDAs/bolt.md", "Not stated", "Yes"],
    ]
    with page.expect_download() as saved:
        press(page, "Download CSV")
    assert "NDAs/<i>acme.txt,<b>Ohio</b>" in Path(saved.value.path()).read_text()
    press(page, "<b>Ohio</b>")
    expect(page.locator("dialog[open] blockquote:visible")).to_have_text(FILES["NDAs/<i>acme.txt"])
    assert (page.locator("b, i").count(), clipped(page)) == (0, [])
    page.keyboard.press("Escape")
    expect(button(page, "<b>Ohio</b>")).to_be_focused()
    page.reload()
    button(page, "Extract").click()
    expect(page.get_by_label("Column's type").last).to_have_value("yes/no")


def test_a_bad_column_says_what_is_wrong_and_a_stopped_run_goes_on(page, serve):
    client, may_go_on = serve(FILES), threading.Event()
    client.parrot.fill = lambda asked: may_go_on.wait(PATIENCE_S) and {"answer": None}
    page.goto(client.url)
    button(page, "Extract").click()
    page.get_by_label("Column's question").fill("Which law governs it?")
    page.get_by_label("Column's type").select_option("choice")
    button(page, "Fill in").click()
    expect(page.locator("#extract-problem")).to_contain_text("two or more choices")
    page.get_by_label("Choices").fill("Ohio, Peru")
    button(page, "Fill in").click()
    button(page, "Stop").click()
    may_go_on.set()
    expect(page.locator("#extract-progress")).to_contain_text("Stopped.")
    expect(button(page, "Download CSV")).to_be_hidden()
    button(page, "Fill in").click()
    expect(page.locator("#grid td")).to_have_count(3)


def test_a_computed_answer_shows_its_rows(page, serve):
    client = serve({"orders.csv": "City,Quantity\nOslo,25\nLima,10\nYork,7\n"})
    client.parrot.fill = lambda asked: {"find": "total", "of": "Quantity"}
    page.goto(client.url)
    ask(page, "In orders: what is the total quantity?")
    expect(page.locator(".answer")).to_contain_text("42")
    expect(page.locator(".source td:visible")).to_have_text(["Oslo", "25", "Lima", "10", "York", "7"])
