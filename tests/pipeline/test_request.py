import pytest

from ragserve.config import QuestionSettings
from ragserve.context import Context
from ragserve.generation.protocol import Completion
from ragserve.pipeline.prompt import Prompt
from ragserve.pipeline.request import Request
from ragserve.records import EVERYTHING, Explanation


@pytest.mark.parametrize(("ending", "cure"), [("length", "raise max_tokens"), ("stop", "ask again")])
def test_reasoning_with_no_answer_is_not_the_answer_and_is_warned_of(ending, cure):
    request = Request("Why?", [], QuestionSettings(), EVERYTHING)
    answer = request.answer(Context(Explanation()), Prompt([], (), ()), Completion("", ending, 9, 9, 9, 0.0, "Hm."))
    assert (answer.text, answer.reasoning) == ("", "Hm.") and cure in answer.warnings[0]
