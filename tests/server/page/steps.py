"""What a person does on the page."""

from playwright.sync_api import expect

MARKUP = "<img src=x onerror=\"document.title='changed'\"> <b>bold</b>"


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def ask(page, question, wait=True):
    page.get_by_label("Question", exact=True).fill(question)
    page.keyboard.press("Enter")
    if wait:
        expect(page.locator("article").last).to_have_attribute("aria-busy", "false")


def pick(page, files):
    expect(page.get_by_label("Question", exact=True)).to_be_enabled()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add documents").click()
    chooser.value.set_files(
        [{"name": n, "mimeType": "text/plain", "buffer": text.encode()} for n, text in files.items()]
    )


def give_key(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def history(call):
    return [message.content for message in call.history]


def hold_upload(page, name):
    """The PUT of this name waits in the returned list."""
    held = []
    page.route(f"**/documents/{name}", lambda route: held.append(route), times=1)
    return held


def tab_to(page, label):
    """Presses Tab until the control with this label or text has the focus."""
    for _ in range(60):
        if page.evaluate("document.activeElement.ariaLabel ?? document.activeElement.textContent.trim()") == label:
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"the keyboard does not reach {label}")


def clipped(page):
    """What is cut off, or lies beyond the window's edge."""
    return page.evaluate(
        """[...document.querySelectorAll("html, nav, main > *, aside, .source, .label, .label *")]
        .filter((node) => node.scrollWidth > node.clientWidth || node.getBoundingClientRect().right > innerWidth)
        .map((node) => node.outerHTML.slice(0, 80))"""
    )


def copied(page, label):
    page.get_by_label(label).click()
    return page.evaluate("navigator.clipboard.readText()")
