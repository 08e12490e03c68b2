"""Reads another server's streamed reply, and parts its reasoning from its answer."""

import json
from contextlib import suppress
from typing import Any

from ragserve.errors import GeneratorError, RagserveError
from ragserve.generation.remote.endpoint import Endpoint, error_message
from ragserve.generation.text import Reply
from ragserve.models.chat import ChatFormat
from ragserve.models.vocabulary import Vocabulary
from ragserve.records import FinishReason, Message, ReasoningEffort

_OPEN, _CLOSE = "<think>", "</think>"
_ENDINGS: dict[str, FinishReason] = {"length": "length", "stop": "stop", "eos": "stop", "eos_token": "stop"}


class RemoteReply:
    """`opens_thought` says whether its content begins inside reasoning that only a closing tag shows.

    That is so where the server's template writes the opening tag and the server does not parse it. Content is then
    held back until the tag comes, or the reply ends without one. `read` corrects the flag for the next reply.
    """

    def __init__(self, endpoint: Endpoint, reply: Reply, opens_thought: bool) -> None:
        self.opens_thought, self.has_begun = opens_thought, False
        self.text = self.reasoning = ""
        self.usage: dict[str, int] = {}
        self._endpoint, self._reply = endpoint, reply
        self._held: str | None = "" if opens_thought else None

    async def read(self, body: dict[str, Any], silence_s: float) -> FinishReason:
        ending = None
        async with self._endpoint.request("/chat/completions", body, silence_s) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                chunk = json.loads(data)
                if chunk.get("error"):
                    raise GeneratorError(f"{self._endpoint} failed: {error_message(chunk)}")
                self.usage, self.has_begun = chunk.get("usage") or self.usage, True
                for choice in chunk.get("choices") or ():
                    self._take(choice.get("delta") or {})
                    ending = choice.get("finish_reason") or ending
        if ending not in _ENDINGS:
            reason = f" ({ending})" if ending else ""
            raise GeneratorError(
                f"{self._endpoint} ended its reply before the answer was complete{reason}; see its log"
            )
        self._finish(_ENDINGS[ending])
        return _ENDINGS[ending]

    def _take(self, delta: dict[str, Any]) -> None:
        if reasoning := delta.get("reasoning_content") or delta.get("reasoning"):
            self._held, self.opens_thought = None, False
            self._reply.reason(reasoning)
        content = delta.get("content") or ""
        if self._held is None:
            self._reply.write(content)
            return
        self._held += content
        if _CLOSE in self._held:
            self._reply.write(_OPEN + self._held.lstrip().removeprefix(_OPEN))
            self._held = None

    def _finish(self, finish_reason: FinishReason) -> None:
        reply, held = self._reply, self._held or ""
        if held and finish_reason == "length":
            held = _OPEN + held.lstrip().removeprefix(_OPEN)
        elif held:
            self.opens_thought = False
        reply.write(held, final=True)
        self.reasoning, self.text = reply.reasoning, reply.text
        before, closed, after = reply.text.partition(_CLOSE)
        if closed and not reply.reasoning and _OPEN not in before:
            self.reasoning, self.text, self.opens_thought = before.strip(), after.lstrip(), True


def opens_thought(vocabulary: Vocabulary | None, effort: ReasoningEffort) -> bool:
    with suppress(RagserveError):  # The server may well have a template of its own that works.
        if vocabulary is not None:
            chat = ChatFormat(vocabulary)
            return chat.opening(chat.encode([Message("user", "Hello")], effort)).startswith(_OPEN)
    return False
