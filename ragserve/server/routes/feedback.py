"""POST /feedback."""

from dataclasses import dataclass
from typing import Literal

from aiohttp import web
from pydantic import Field

from ragserve.server.http.keys import caller_of
from ragserve.server.http.wire import json_response, read_json
from ragserve.server.question_log import QuestionLog
from ragserve.server.routes.query import QuestionRequest, Text


class Feedback(QuestionRequest):
    """The question as it was asked, and what came of it."""

    rating: Literal["up", "down"]
    answer: Text
    facts: list[Text] = Field([], description="The words of the sources that the answer rests on")
    id: str | None = Field(None, max_length=100, description="For `eval`, a rating replaces an earlier one with its id")


@dataclass(frozen=True)
class Receipt:
    logged: bool


class FeedbackRoutes:
    def __init__(self, log: QuestionLog) -> None:
        self._log = log

    async def feedback(self, request: web.Request) -> web.Response:
        """Write a person's rating of an answer to the log of questions, if there is one."""
        body, caller = await read_json(request, Feedback), caller_of(request)
        line = body.model_dump(include={"question", "history", "where", "rating", "id"}, exclude_defaults=True) | {
            "reply": body.answer
        }
        if body.rating == "up":  # `eval` takes these two for what is right.
            line |= {"answers": [body.answer], "facts": body.facts}
        if body.where and caller.scope.hidden:  # `eval` sees whole paths, and this key's are their ends.
            globs = [body.where] if isinstance(body.where, str) else body.where
            line["where"] = [each.lstrip("/") or "*" for each in globs]
        return json_response(Receipt(await self._log.note_rating(caller.name, line)))
