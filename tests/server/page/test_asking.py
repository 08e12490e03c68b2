import json
import re

import pytest
from playwright.sync_api import expect

from harness.client import until
from ragserve.evaluation.questions import read_questions
from tests.server.page.steps import MARKUP, ask, button, copied, give_key, history, pick

UNANSWERED = "[This question was not answered.]"
COMMANDS = (
    "# Stop the printer service first, or it will keep the old queue open and lose jobs\n"
    "systemctl stop printer\n"
    "rm -r /var/spool/printer"
)


def test_a_user_uploads_asks_and_opens_the_source_and_markup_stays_text(page, real):
    name, text = "<i>lighthouse.txt", f"The lighthouse keeper is paid in {MARKUP} coins."
    requested = []
    page.on("request", note := lambda request: requested.append(request.url))
    page.goto(real.url)
    pick(page, {name: text})
    expect(page.locator("#documents")).to_contain_text(name)
    ask(page, "How is the lighthouse keeper paid?")
    expect(page.locator(".answer")).not_to_be_empty()
    page.locator("summary", has_text=name).click()
    expect(page.locator("details[open] blockquote")).to_have_text(text)
    expect(page.locator("details[open] mark").first).to_contain_text("The lighthouse keeper is paid")
    assert (page.locator("#turns :is(img, b, i), #documents i").count(), page.title()) == (0, "ragserve")
    page.once("dialog", lambda dialog: dialog.accept())
    page.get_by_label(f"Remove {name}").click()
    expect(page.locator("#documents")).not_to_contain_text(name)
    page.remove_listener("request", note)
    assert all(url.startswith(f"{real.url}/") for url in requested)


def test_the_keyboard_alone_asks_opens_a_source_and_stops(page, fake):
    fake.pipeline.texts["a.txt"] = "😊😊 dropped " * 8 + "\nkept"
    page.goto(fake.url)
    expect(page.get_by_label("Question", exact=True)).to_be_focused()
    page.keyboard.insert_text(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_label("Copy answer")).to_be_visible()
    expect(page.locator(".answer")).to_have_text(MARKUP)
    for key in ("Shift+Tab", "Shift+Tab", "Shift+Tab", "Enter"):
        page.keyboard.press(key)
    assert page.locator("details[open] mark").text_content() == "kept"
    fake.parrot.speaking.clear()
    ask(page, "first second", wait=False)
    expect(page.locator(".answer").last).to_have_text("first")
    page.keyboard.press("Escape")
    expect(page.locator(".notes").last).to_have_text("Stopped.")
    until(fake.pipeline.calls[1].future.cancelled)
    assert history(fake.pipeline.calls[1]) == [MARKUP, MARKUP]


def test_a_reload_keeps_the_chat_and_the_draft_and_lists_earlier_chats(page, fake):
    fake.pipeline.texts["a.txt"] = "a passage"
    page.goto(fake.url)
    ask(page, "earlier question")
    button(page, "New chat").click()
    ask(page, "later question")
    page.keyboard.type("a draft")
    page.reload()
    expect(page.locator(".answer")).to_have_text(["later question"])
    expect(page.locator("blockquote")).to_have_text("a passage")
    expect(page.get_by_label("Question", exact=True)).to_have_value("a draft")
    expect(page.locator("#chats .chat")).to_have_text(["later question", "earlier question"])
    expect(page.locator("#chats time")).to_have_text([re.compile(r"\d:\d\d")] * 2)

    other = page.context.new_page()
    other.goto(fake.url)
    button(other, "earlier question").click()
    ask(other, "and then")
    assert history(fake.pipeline.calls[-1]) == ["earlier question"] * 2
    button(other, "later question").click()
    expect(other.get_by_label("Question", exact=True)).to_have_value("a draft")
    other.once("dialog", lambda dialog: dialog.accept())
    button(other, "Delete the chat later question").click()
    for each in (page, other):
        expect(each.locator("#chats .chat")).to_have_text(["earlier question"])


def test_a_full_browser_gives_up_old_passages_and_no_chat(page, fake):
    fake.pipeline.texts["a.txt"] = "long " * 2000
    page.goto(fake.url)
    page.evaluate("localStorage.setItem('other', 'x'.repeat(5 * 2 ** 20 - 15_000))")
    for question in ("one", "two"):
        button(page, "New chat").click()
        ask(page, question)
    button(page, "one").click()
    expect(page.locator("#chats .chat")).to_have_text(["two", "one"])
    expect(page.locator(".source")).to_contain_text("no room to keep the passage")


def test_commands_keep_their_lines_and_answers_show_code_and_lists(page, serve):
    client = serve({"printer.md": f"# Printer\n\n```sh\n{COMMANDS}\n```\n"})
    client.parrot.reply = (
        f"Do **this**:\n\n3. Log in as `root`\n   - on the host\n4. Run:\n\n```sh\n{COMMANDS}\n```\n{MARKUP}"
    )
    page.goto(client.url)
    ask(page, "How do I stop the printer service?")
    page.locator(".source summary").click()
    assert COMMANDS in page.locator("blockquote").inner_text()
    assert COMMANDS in copied(page, "Copy passage")
    expect(page.locator(".answer ol > li")).to_have_count(2)
    expect(page.locator(".answer ol")).to_have_attribute("start", "3")
    expect(page.locator(".answer :is(strong, code, ol ul li)")).to_have_text(["this", "root", "on the host"])
    assert page.locator(".answer pre").inner_text() == copied(page, "Copy code") == COMMANDS
    assert copied(page, "Copy answer") == client.parrot.reply
    expect(page.locator(".answer > p").last).to_contain_text(MARKUP)


def test_a_citation_follows_its_sentence_and_a_warning_is_in_plain_words(page, serve):
    client = serve({"leave.md": "Parental leave lasts 16 weeks."})
    client.parrot.reply = "😊 Parental leave lasts 16 weeks. Bananas are yellow."
    page.goto(client.url)
    ask(page, "How long is parental leave?")
    expect(page.locator(".answer")).to_have_text("😊 Parental leave lasts 16 weeks.1 Bananas are yellow.")
    page.get_by_label("Source 1: leave.md").click()
    expect(page.locator("blockquote")).to_be_visible()
    ask(page, "Summarise budget_2025.xlsx")
    expect(page.locator(".warning:visible")).to_have_text(["No document is named budget_2025.xlsx."])


def test_reasoning_is_apart_from_the_answer_and_stays_out_of_the_history(page, start):
    client = start(reasoning_effort="low")
    page.goto(client.url)
    ask(page, "the answer")
    expect(page.get_by_text("Let me see.")).to_be_hidden()
    page.get_by_text("Reasoning").click()
    expect(page.get_by_text("Let me see.")).to_be_visible()
    expect(page.locator(".answer")).to_have_text("the answer")
    ask(page, "more")
    assert history(client.pipeline.calls[1]) == ["the answer"] * 2


def test_a_long_answer_stays_in_view_above_its_many_sources(page, start):
    client = start(top_k=30)
    client.pipeline.texts |= {f"{number}.txt": "text" for number in range(30)}
    page.goto(client.url)
    ask(page, "line\n\n " * 40 + "end")
    expect(page.locator(".answer p").last).to_be_in_viewport()


def test_a_double_click_on_ask_or_stop_is_one_action(page, fake):
    fake.parrot.speaking.clear()
    page.goto(fake.url)
    page.get_by_label("Question", exact=True).fill("first second")
    button(page.get_by_role("main"), "Ask").dblclick(delay=50)
    expect(page.locator(".answer")).to_have_text("first")
    assert not fake.pipeline.calls[0].future.done()
    page.get_by_label("Question", exact=True).fill("a draft")
    button(page, "Stop").dblclick(delay=50)
    until(fake.pipeline.calls[0].future.cancelled)
    expect(page.locator(".notes")).to_have_text(["Stopped."])
    expect(page.get_by_label("Question", exact=True)).to_have_value("a draft")
    assert len(fake.pipeline.calls) == 1


def test_a_failed_question_can_be_tried_again_and_is_what_the_next_one_follows(page, fake):
    page.goto(fake.url)
    fake.parrot.fail("/srv/models/weights is gone")
    ask(page, "lost question")
    expect(page.locator("article .problem")).to_contain_text("The server could not answer.")
    fake.parrot.error = None
    ask(page, "next question")
    button(page, "Retry").click()
    expect(page.locator(".answer")).to_have_text(["lost question", "next question"])
    assert [history(call) for call in fake.pipeline.calls] == [[], ["lost question", UNANSWERED], []]


@pytest.mark.parametrize("cause", ["length", "fault", "reload"])
def test_an_answer_that_is_cut_off_says_so_also_to_the_model_and_can_be_tried_again(page, start, cause):
    client = start(max_tokens=1 if cause == "length" else 9)
    if cause != "length":
        client.parrot.speaking.clear()
    page.goto(client.url)
    expect(page.locator("#state")).to_have_text("Ready")
    ask(page, "first second", wait=False)
    expect(page.locator(".answer")).to_have_text("first")
    if cause == "fault":
        client.parrot.fail("it broke")
    elif cause == "reload":
        page.reload()
    expect(page.locator(".notes p")).to_be_visible()
    client.parrot.error = None
    client.parrot.speaking.set()
    ask(page, "why")
    assert history(client.pipeline.calls[1]) == ["first second", "first [This answer was cut off.]"]
    button(page, "Retry").click()
    expect(page.locator(".answer")).to_have_text(["first second", "why"])
    expect(page.locator(".notes p")).to_have_count(0)


def test_a_question_stopped_before_its_first_word_is_what_the_next_one_follows(page, fake):
    page.goto(fake.url)
    page.route("**/query", lambda route: None, times=1)
    ask(page, "Tell me about Falcon", wait=False)
    button(page, "Stop").click()
    expect(page.locator(".notes")).to_have_text("Stopped.")
    ask(page, "What is its budget?")
    assert history(fake.pipeline.calls[-1]) == ["Tell me about Falcon", UNANSWERED]


@pytest.mark.parametrize("ending", ["refused", "reload"])
def test_a_retry_that_fails_keeps_the_text_that_was_there(page, start, ending):
    page.goto(start(max_tokens=2).url)
    ask(page, "first second third")
    page.route("**/query", lambda route: route.abort() if ending == "refused" else None)
    button(page, "Retry").click()
    if ending == "reload":
        page.reload()
    expect(page.locator("article .problem")).to_be_visible()
    expect(page.locator(".answer")).to_have_text("first second")


def test_an_answer_goes_on_behind_another_chat_and_two_tabs_lose_no_turn(page, fake):
    page.goto(fake.url)
    ask(page, "one")
    fake.parrot.speaking.clear()
    ask(page, "two here", wait=False)
    expect(page.locator(".answer").last).to_have_text("two")
    other = page.context.new_page()
    other.goto(fake.url)
    button(other, "one").click()
    ask(other, "three there", wait=False)
    expect(other.locator(".answer").last).to_have_text("three")
    button(page, "New chat").click()
    fake.parrot.speaking.set()
    expect(other.locator(".answer")).to_have_text(["one", "two here", "three there"])
    page.reload()
    button(page, "one").click()
    expect(page.locator(".answer")).to_have_text(["one", "two here", "three there"])


def test_an_empty_reply_says_so_and_only_a_long_question_is_called_too_long(page, serve):
    client = serve({"leave.md": "Parental leave lasts 16 weeks."})
    client.parrot.reply = " "
    page.goto(client.url)
    ask(page, "How long is parental leave?")
    expect(page.locator(".notes")).to_contain_text("The model gave no answer.")
    expect(button(page, "Retry")).to_be_visible()
    ask(page, "leave " * 20_000)
    expect(page.locator(".notes").last).to_contain_text("too long")
    client.parrot.reply = "It lasts 16 weeks."
    ask(page, "And parental leave?")
    expect(page.locator(".answer").last).to_contain_text("It lasts 16 weeks.")


def test_markdown_is_read_as_commonmark_and_its_links_and_pictures_stay_text(page, serve):
    client = serve({"leave.md": "Parental leave lasts 16 weeks."})
    link = "[here](http://127.0.0.1/a) ![b](http://127.0.0.1/b.png) <http://127.0.0.1/c>"
    client.parrot.reply = (
        "**Parental leave lasts 16 weeks.**\n\n1. a\n1. b\n1. c\n\n> quoted\n\n---\n\n"
        f"| x | y |\n|---|---|\n| p \\| q | r |\n\n*outer **inner** end*\n\n{link}"
    )
    page.goto(client.url)
    ask(page, "How long is parental leave?")
    answer = page.locator(".answer")
    expect(answer.locator("p:has(> strong) .citation")).to_have_count(1)
    for part, texts in {
        "ol > li:not([value])": ["a", "b", "c"],
        "td": ["p | q", "r"],
        "em > strong": ["inner"],
    }.items():
        expect(answer.locator(part)).to_have_text(texts)
    expect(answer.locator("blockquote:has(+ hr)")).to_have_text("quoted")
    expect(answer.locator("> p").last).to_have_text(link)
    assert answer.locator("a, img").count() == 0


def test_copy_works_while_text_streams_and_the_focus_outlasts_the_answer(page, serve):
    client = serve({"leave.md": "Parental leave lasts 16 weeks."})
    client.parrot.pieces = lambda messages: ["```\nls\n```\n\nThen", " more."]
    client.parrot.speaking.clear()
    page.goto(client.url)
    ask(page, "How long is parental leave?", wait=False)
    page.get_by_label("Copy code").hover()
    page.mouse.down()
    client.parrot.speaking.set()
    expect(page.locator("article")).to_have_attribute("aria-busy", "false")
    page.mouse.up()
    assert page.evaluate("navigator.clipboard.readText()") == "ls"
    expect(page.get_by_label("Copy code")).to_be_focused()

    client.parrot.speaking.clear()
    ask(page, "And parental leave?", wait=False)
    button(page, "Stop").focus()
    client.parrot.speaking.set()
    expect(page.get_by_label("Question", exact=True)).to_be_focused()


def test_a_table_is_shown_as_one_and_a_phone_can_press_a_citation(page, serve):
    client = serve({"stock.csv": "Item,Note,Count\n😊 bolts,,12\nnuts,<b>bold</b>,\n"}, keep=1)
    client.parrot.reply = "The count of bolts is 12."
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(client.url)
    ask(page, "What is the count of bolts?")
    box = page.locator(".citation").bounding_box()
    assert min(box["width"], box["height"]) >= 32
    page.locator(".citation").click()
    expect(page.locator(".source th")).to_have_text(["Item", "Note", "Count"])
    expect(page.locator(".source td")).to_have_text(["😊 bolts", "", "12", "nuts", "<b>bold</b>", ""])


def test_a_rating_goes_to_the_log_in_a_form_that_eval_reads(page, serve, tmp_path):
    keys, log = [{"name": "hr", "key": "k", "folders": ["hr"]}], tmp_path / "log.jsonl"
    client = serve({"hr/leave.md": "Parental leave lasts 16 weeks."}, question_log=log, keys=keys)
    client.parrot.reply = "Parental leave lasts 16 weeks."
    page.goto(client.url)
    give_key(page, "k")
    expect(page.get_by_text("Questions are logged")).to_be_visible()
    page.get_by_label("Ask drive/hr/", exact=True).check()
    for question, ratings in (("How long is leave?", ["Good", "Bad"]), ("And parental leave?", ["Good"])):
        ask(page, question)
        for rating in ratings:
            page.get_by_label(f"{rating} answer").last.press("Enter")
            expect(page.get_by_label(f"{rating} answer").last).to_have_attribute("aria-pressed", "true")
    lines = [line for line in map(json.loads, log.read_text().splitlines()) if line["outcome"] == "rated"]
    assert [(line["key"], line["rating"], line["reply"]) for line in lines] == [
        ("hr", rating, client.parrot.reply) for rating in ("up", "down", "up")
    ]
    [right] = [question for question in read_questions(log) if question.answers]
    assert (right.text, len(right.history), right.facts) == ("And parental leave?", 2, (client.parrot.reply,))
    assert client.pipeline.count(right.where) == 1 and right.where
