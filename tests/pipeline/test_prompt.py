from dataclasses import replace
from types import SimpleNamespace

import pytest

from ragserve.context import Context
from ragserve.errors import UsageError
from ragserve.pipeline.prompt import INSTRUCTIONS, fit_prompt, write_messages
from ragserve.records import Explanation, Source

WORDS = SimpleNamespace(
    max_context=100,
    count_tokens=lambda texts: [len(text.split()) for text in texts],
    prompt_tokens=lambda messages: sum(len(message.content.split()) for message in messages),
)


def passage(name, words):
    text = " ".join([name] * words)
    return Source(name, None, text, 1.0, "", ((0, len(text)),))


def context(*sources):
    return Context(Explanation(), sources)


def test_whole_low_ranked_passages_are_dropped_reported_and_not_cited():
    prompt = fit_prompt(WORDS, "Answer.", (), context(*(passage(name, 30) for name in "abcde")), "Why?", max_tokens=20)
    assert [source.source for source in prompt.sources] == ["a", "b"]
    assert prompt.messages[1].content.split().count("b") == 30 and " c " not in prompt.messages[1].content
    assert "3 of the lowest-ranked passages" in prompt.warnings[0]


@pytest.mark.parametrize(
    ("question", "words", "is_whole", "notes"),
    [
        ("Why is that?", 5, False, []),
        ("Why is that?", 5, True, ["in full"]),
        ("Why is that?", 700, False, ["in full"]),
        ("Was kostet es?", 5, False, ["language of the question"]),
    ],
)
def test_what_one_question_needs_said_stands_with_it_unless_the_instructions_are_replaced(
    question, words, is_whole, notes
):
    given = replace(context(passage("a", words)), is_whole=is_whole)
    system, asked = write_messages(INSTRUCTIONS, (), given, question)
    assert system.content == INSTRUCTIONS
    assert [note for note in ("in full", "language of the question") if note in asked.content] == notes
    assert write_messages("Be a pirate.", (), given, question)[1].content.count("\n\n") == 1


def test_passages_of_one_list_are_read_as_one_and_the_others_keep_their_numbers():
    places = [("a", "x", 3), ("b", "x", 4), ("c", "y", 5)]
    sources = [replace(passage(name, 1), label=f"{key}.md", document=key, position=at) for name, key, at in places]
    assert (
        write_messages(None, (), context(*sources), "Why?")[0].content
        == "[1] x.md\na\nb\n\n[3] y.md\nc\n\nQuestion: Why?"
    )


def test_a_passage_that_cannot_fit_alone_is_a_refusal_and_not_an_answer_from_nothing():
    with pytest.raises(UsageError, match="with its best passage"):
        fit_prompt(WORDS, None, (), context(passage("a", 90)), "Why?", max_tokens=20)


def test_a_label_that_passages_share_is_counted_once():
    rows = [replace(passage("a", 5), label="long " * 9, document="d", position=at) for at in range(10)]
    assert len(fit_prompt(WORDS, None, (), context(*rows), "Why?", max_tokens=20).sources) == 10
