import re
import threading

import pytest
from playwright.sync_api import expect

from harness.client import PATIENCE_S, until
from tests.server.page.steps import ask, button, clipped, give_key, hold_upload, pick


def uploads(client):
    folder = client.pipeline.settings.index / "uploads"
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_300_files_have_one_count_cancel_a_summary_and_a_warning_before_leaving(page, fake):
    page.goto(fake.url)
    hold_upload(page, "12.txt")
    pick(page, {f"{number}.txt": " " if number == 3 else "text" for number in range(1, 301)})
    expect(page.locator("#progress")).to_contain_text("12 of 300")
    expect(page.locator("#notices > li")).to_have_count(0)
    with page.expect_event("dialog") as warning:
        page.evaluate("setTimeout(() => location.reload())")
    assert warning.value.type == "beforeunload"
    warning.value.dismiss()
    button(page, "Cancel").click()
    expect(page.locator("#notices p")).to_have_text("300 files: 10 added, 1 not added, 289 not sent.")
    expect(page.locator("#notices")).to_contain_text("3.txt It holds no text.")
    assert len(uploads(fake)) == 10
    hold_upload(page, "14.txt")
    button(page, "Send the rest").click()
    expect(page.locator("#progress")).to_contain_text("3 of 289")


def test_a_name_that_exists_among_the_uploads_or_on_the_server_is_asked_about_first(page, serve):
    client = serve({"hr/policy.txt": "On the drive."})
    for name in ("a.txt", "b.txt"):
        client.call("PUT", f"/documents/{name}", "Old.")
    page.goto(client.url)
    pick(page, {"a.txt": "New.", "policy.txt": "New."})
    for words in ("a.txt has been uploaded before", "drive/hr/policy.txt is already here"):
        expect(page.get_by_role("dialog")).to_contain_text(words)
        button(page, "Skip").click()
    expect(page.locator("#notices")).to_contain_text("2 files: 2 skipped.")
    assert uploads(client) == {"a.txt": "Old.", "b.txt": "Old."}

    pick(page, {"a.txt": "New.", "b.txt": "New.", "policy.txt": "New."})
    page.get_by_label("Do the same").check()
    button(page, "Replace").click()
    button(page, "Keep both").click()
    expect(page.locator("#notices")).to_contain_text("3 files: 1 added, 2 replaced.")
    assert set(uploads(client).values()) == {"New."}


def test_a_name_taken_a_moment_ago_is_asked_about_too(page, serve):
    client = serve({})
    page.goto(client.url)
    held = hold_upload(page, "a.txt")
    pick(page, {"a.txt": "Mine."})
    until(lambda: page.wait_for_timeout(10) or held)
    client.call("PUT", "/documents/a.txt", "A colleague's.")
    held[0].continue_()
    expect(page.get_by_role("dialog")).to_contain_text("a.txt has been uploaded before")
    assert uploads(client) == {"a.txt": "A colleague's."}


def test_the_list_shows_a_removal_during_an_upload_and_changes_from_elsewhere(page, serve):
    client = serve({})
    client.call("PUT", "/documents/old.txt", "Old.")
    page.goto(client.url)
    page.once("dialog", lambda dialog: dialog.accept())
    hold_upload(page, "slow.txt")
    pick(page, {"slow.txt": "Slow."})
    page.get_by_label("Remove old.txt").click()
    expect(page.locator("#documents .file")).to_have_count(0)
    expect(page.locator("#progress")).to_contain_text("slow.txt")
    client.call("PUT", "/documents/elsewhere.txt", "From another tab.")
    expect(page.locator("#documents .name")).to_have_text(["elsewhere.txt"])


def test_dropped_files_go_in_the_keys_folder_and_messages_show_no_server_path(page, serve, tmp_path):
    client = serve({"hr/a.txt": "Text."}, keys=[{"name": "hr", "key": "k", "folders": ["hr"], "write": True}])
    page.goto(client.url)
    give_key(page, "k")
    expect(page.get_by_label("Add to")).to_have_value("drive/hr")
    drop = """() => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([], "empty.txt"));
        dataTransfer.items.add(new File(['{"text": "Good."}\\n{broken\\n'], "50% #1?.jsonl"));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
    }"""
    page.evaluate(drop)
    expect(page.locator("#notices p")).to_have_text("2 files: 1 added, 1 not added.")
    expect(page.locator("#notices ul li")).to_have_count(2)
    assert list(uploads(client)) == ["drive/hr/50% #1?.jsonl"]
    assert tmp_path.name not in page.content()


@pytest.mark.parametrize("width", [320, 1280])
def test_long_and_equal_names_can_be_told_apart_and_filtered_by_their_words(page, serve, tmp_path, width):
    long = "Minutes_of_the_quarterly_meeting_of_the_steering_committee_for_the_new_warehouse"
    files = {f"{folder}/{long}_{end}.md": f"# Rent\n\nThe rent is {folder} {end}." for folder in "ab" for end in "xy"}
    files |= {f"wiki/{bird} - Wikipédia.txt": "A bird." for bird in ("Duck", "Goose", "Swan", "Tern")}
    page.set_viewport_size({"width": width, "height": 640})
    page.goto(serve(files, top_k=4, keep=1).url)
    expect(page.locator("#documents .file")).to_have_count(8)
    ask(page, "What is the rent?")
    rows = {(f"{long}_{end}.md", f"drive / {folder} · Rent") for folder in "ab" for end in "xy"}
    assert (
        set(zip(*(page.locator(f".source .{part}").all_inner_texts() for part in ("name", "place")), strict=True))
        == rows
    )
    for view in ("Status", "Documents"):
        assert clipped(page) == []
        page.get_by_role("navigation").get_by_role("button", name=view).click()
    assert clipped(page) == []
    expect(page.locator("#documents .folder > button")).to_have_text(["drive", "a", "b", "wiki"])
    for words, found in (("duck wikipedia", ["Duck - Wikipédia.txt"]), (tmp_path.name, [])):
        page.get_by_label("Filter documents").fill(words)
        expect(page.locator("#documents .name")).to_have_text(found)


def test_a_new_version_in_another_folder_or_letter_case_can_replace_the_old(page, serve):
    client = serve({})
    for name in ("hr/policy.txt", "Prices.txt"):
        client.call("PUT", f"/documents/{name}", "Old.")
    page.goto(client.url)
    pick(page, {"policy.txt": "New.", "prices.TXT": "New.", "desktop.ini": "[.ShellClassInfo]"})
    for words in ("hr/policy.txt is already here", "Prices.txt is already here"):
        expect(page.get_by_role("dialog")).to_contain_text(words)
        button(page, "Replace").click()
    expect(page.locator("#notices")).to_have_text("3 files: 2 replaced, 1 skipped.")
    assert uploads(client) == {"hr/policy.txt": "New.", "Prices.txt": "New."}


def test_a_file_being_read_shows_so_and_cancel_says_that_it_was_stored(page, fake):
    upload, may_store = fake.pipeline.upload, threading.Event()
    fake.pipeline.upload = lambda *given, **named: may_store.wait(PATIENCE_S) and upload(*given, **named)
    page.goto(fake.url)
    pick(page, {"a.txt": "Text.", "b.txt": "Text."})
    expect(page.locator("#progress")).to_contain_text("Reading a.txt")
    button(page, "Cancel").click()
    may_store.set()
    expect(page.locator("#notices p")).to_have_text("2 files: 1 added, 1 not sent.")
    assert list(uploads(fake)) == ["a.txt"]


def test_one_large_file_shows_how_much_of_it_has_gone(page, fake):
    page.goto(fake.url)
    network = page.context.new_cdp_session(page)
    slow = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": 50_000}
    network.send("Network.emulateNetworkConditions", slow)
    pick(page, {"large.txt": "word " * 100_000})
    expect(page.locator("#progress-name")).to_have_text(re.compile(r"Sent [1-9]\d?% of large.txt"))
    button(page, "Cancel").click()
    network.detach()
    expect(page.locator("#notices p")).to_have_text("1 file: 1 not sent.")


def test_the_summary_counts_its_messages_and_each_has_a_cure(page, fake):
    page.goto(fake.url)
    pick(page, {f"{number}.txt": " " for number in range(6)} | {"broken.docx": "PK\x03\x04 and no more"})
    page.get_by_text("7 messages").click()
    expect(page.locator("#notices ul li").last).to_contain_text("Open it, save a new copy")
    assert page.locator("#notices ul").evaluate("(list) => list.scrollHeight <= list.clientHeight")


def test_a_removal_keeps_the_place_in_the_list(page, fake):
    for number in range(8):
        fake.call("PUT", f"/documents/{number}.txt", "Text.")
    page.set_viewport_size({"width": 1280, "height": 320})
    page.goto(fake.url)
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_label("Remove 6.txt").press("Enter")
    expect(page.get_by_label("Remove 7.txt")).to_be_focused()
    expect(page.get_by_label("Remove 7.txt")).to_be_in_viewport()
