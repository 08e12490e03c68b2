import pytest

from ragserve import UsageError
from ragserve.config import QuestionSettings
from ragserve.context import Context
from ragserve.pipeline.prompt import fit_prompt
from ragserve.pipeline.request import Request
from ragserve.records import EVERYTHING, Explanation, Message

LONG = "word " * 20_000


class Words:
    """A generator whose tokens are words, and that records how much it is given to tokenise."""

    max_context = 2048

    def __init__(self):
        self.chars = [0]

    def count_tokens(self, texts):
        self.chars += map(len, texts)
        return [len(text.split()) for text in texts]

    def prompt_tokens(self, messages):
        return sum(self.count_tokens([message.content for message in messages]))


@pytest.mark.parametrize(
    ("question", "system"),
    [(LONG, []), (LONG[:15_000], []), ("Why?", [LONG] * 10), ("Why?", [LONG[:5000]] * 200), ("Why" + " " * 99_000, [])],
    ids=["huge", "just too long", "huge instructions", "many instructions", "blank"],
)
def test_what_cannot_fit_is_refused_after_at_most_one_window_has_been_read(question, system):
    request = Request(question, [Message("system", text) for text in system], QuestionSettings(), EVERYTHING)
    with pytest.raises(UsageError, match=r"longer than the 2048 tokens.*shorten it"):
        request.for_context((words := Words()).count_tokens, words.max_context, None)
    assert sum(words.chars) < 20_000 and max(words.chars) <= 4096


def test_of_a_long_history_only_the_turns_that_could_fit_are_read():
    history = [Message("user", f"{turn} {LONG[:5000]}") for turn in range(200)]
    Request("Why?", history, QuestionSettings(), EVERYTHING).for_context((words := Words()).count_tokens, 2048, None)
    prompt = fit_prompt(words, None, history, Context(Explanation()), "Why?", max_tokens=256)
    assert prompt.messages[0] == history[-1] and "199 of the earliest" in prompt.warnings[0]
    assert sum(words.chars) < 30_000


def test_retrieval_reads_the_start_and_the_end_of_a_very_long_question():
    searched = Request(f"See this. {LONG} What is the fee?", [], QuestionSettings(), EVERYTHING).searched
    assert searched.startswith("See this.") and searched.endswith("What is the fee?") and len(searched) < 5000
