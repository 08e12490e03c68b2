from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from ragserve.records import Answer, Message, Source, Timings, Usage
from ragserve.server.openai.chat import ending_of, without_ending
from tests.server.openai.test_chat import chat, user

MODEL = "ragserve-sources"
SOURCE = Source("/docs/a.pdf", 3, "text", 1.0, name="a.pdf", document="id")
ANSWER = Answer("Yes.", (SOURCE,), "stop", (), Usage(0, 0, 0, 0, 0), Timings(0, 0, 0, 0, 0))


def listed(**changes):
    answer = replace(ANSWER, **changes)
    return answer.text + ending_of(answer, lambda source: f"http://localhost/{source.document}")


def test_passages_of_one_page_share_a_line_and_warnings_come_first():
    text = listed(sources=(SOURCE, replace(SOURCE, page=None), SOURCE), warnings=("The evidence is weak",))
    assert text == (
        "Yes.\n\nNote: The evidence is weak\n\nSources:\n\n"
        "- [a.pdf, page 3](http://localhost/id) (1, 3)\n- [a.pdf](http://localhost/id) (2)"
    )
    assert without_ending(Message("assistant", text)).content == listed(sources=()) == "Yes."


def test_without_links_the_warnings_still_end_the_text():
    assert ending_of(replace(ANSWER, warnings=("No *x*",)), None) == "\n\nNote: No \\*x\\*"
    assert ending_of(ANSWER, None) == ""


@settings(max_examples=150)
@given(st.text("a_*`[]()<>!\\&#;~ \né", min_size=1, max_size=12).filter(str.strip))
def test_any_name_stays_the_text_of_its_one_link(name):
    line = MarkdownIt().parse(listed(sources=(replace(SOURCE, name=name),)))[-4].children
    assert [token.type for token in line] == ["link_open", "text", "link_close", "text"]
    assert (line[0].attrs["href"], line[1].content) == ("http://localhost/id", " ".join(name.split()) + ", page 3")


def test_an_answer_cut_off_inside_code_does_not_swallow_its_sources():
    assert '<a href="http://localhost/id">' in MarkdownIt().render(listed(text="Run:\n```sh\nmake"))


def test_the_list_ends_the_reply_streamed_or_not_and_is_kept_from_the_model(fake):
    fake.call("PUT", "/documents/a.txt", "text")
    reply = chat(fake, user("hi"), model=MODEL).choices[0].message
    assert reply.content.startswith(f"hi\n\nSources:\n\n- [a.txt]({fake.url}/documents/")
    chunks = chat(fake, user("hi"), reply, user("hi"), model=MODEL, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == reply.content
    assert fake.pipeline.calls[1].history[1] == Message("assistant", "hi")
    assert chat(fake, user("hi")).choices[0].message.content == "hi"


@pytest.mark.parametrize(
    ("given", "headers", "link"),
    [
        ({"public_url": "https://localhost/rag/"}, {}, "(https://localhost/rag/documents/"),
        ({}, {"Host": "localhost", "X-Forwarded-Proto": "https"}, "(https://localhost/documents/"),
        ({"api_key": "k"}, {"Host": "localhost", "Authorization": "Bearer k"}, "(http://localhost/#document="),
    ],
)
def test_links_lead_to_where_the_browser_reaches_the_server(start, given, headers, link):
    client = start(**given)
    client.call("PUT", "/documents/a.txt", "text", headers)
    assert link in client.post("/v1/chat/completions", {"model": MODEL, "messages": [user("hi")]}, headers).text


def test_a_front_ends_own_task_is_plain_chat(fake):
    task = "### Task:\nName this chat.\n<chat_history>\nUSER: hi\n</chat_history>"
    assert chat(fake, user(task), model=MODEL).choices[0].message.content == task
    assert not fake.pipeline.calls[0].retrieve
