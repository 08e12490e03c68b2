import re
import threading
from contextlib import closing

from playwright.sync_api import expect

from ragserve.threads import LoopThread
from tests.generation.test_remote import Peer
from tests.server.page.steps import ask, button


def test_the_engines_figures_are_behind_status_with_the_gpu_rows(page, fake):
    page.goto(fake.url)
    expect(page.locator("#state")).to_have_text("Ready")
    ask(page, "a question")
    assert not re.search("KV|token|GPU|Layers|context|Backlog", page.locator("body").inner_text(), re.IGNORECASE)
    button(page, "Status").click()
    for row in ("LayersGPU 10 · RAM 8 · Disk 6", "KV tokensGPU 4,096", "In all1.50 GiB of 2.00 GiB", "KV cache512 MiB"):
        expect(page.locator(".line:visible", has_text=row)).to_have_count(1)


def test_a_failed_server_has_a_banner_and_its_cause_is_behind_status(page, fake):
    fake.parrot.fail("cannot read /srv/my models/weights.gguf: it is gone")
    page.goto(fake.url)
    expect(page.locator("#banner")).to_contain_text("can give no more answers")
    expect(page.locator("#state")).to_have_text("Failed")
    button(page, "Status").click()
    expect(page.locator("#failure")).to_have_text("cannot read weights.gguf: it is gone")


def test_a_server_that_hangs_is_said_to_until_it_answers_again(browser, fake):
    page = browser.new_page()  # Its clock cannot be put back.
    page.clock.install()
    page.goto(fake.url)
    expect(page.locator("#state")).to_have_text("Ready")
    status, hanging, released = fake.pipeline.status, threading.Event(), threading.Event()
    fake.pipeline.status = lambda: hanging.set() or (released.wait() and status())
    try:
        while not hanging.wait(0.05):
            page.clock.run_for(1000)
        page.clock.run_for(5000)
        expect(page.locator("#state")).to_have_text("Not responding")
        expect(page.locator("#banner")).to_contain_text("not responding")
    finally:
        released.set()
    expect(page.locator("#state")).to_have_text("Ready")
    expect(page.locator("#banner")).to_be_hidden()
    page.close()


def test_a_read_only_server_says_so(page, start):
    page.goto(start(read_only=True).url)
    expect(page.get_by_text("Read-only")).to_be_visible()
    expect(page.get_by_role("button", name="Add")).to_have_count(0)
    ask(page, "a question")
    expect(
        page.get_by_text("Questions are logged").or_(page.get_by_label("Good answer")).locator("visible=true")
    ).to_have_count(0)


def test_a_remote_generator_that_fails_fails_one_question(page, serve):
    with closing(LoopThread("peer")) as loop:
        loop.run((peer := Peer()).start())
        page.goto(serve({"leave.md": "Leave lasts 16 weeks."}, generator_url=f"{peer.url}/v1", model="served").url)
        peer.refusal = (500, "out of memory")
        ask(page, "How long is leave?")
        expect(page.locator("article .problem")).to_contain_text("The server could not answer.")
        assert peer.url not in page.content()
        peer.refusal = (400, "no such role")
        button(page, "Retry").click()
        expect(page.locator("article .problem")).to_contain_text("Another server refused the request")
        assert peer.url not in page.content()
        peer.refusal = None
        button(page, "Retry").click()
        expect(page.locator(".answer")).to_have_text("hi")
        expect(page.locator("#state")).to_have_text("Ready")
        loop.run(peer.runner.cleanup())
