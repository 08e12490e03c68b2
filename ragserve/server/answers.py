"""Carries an answer from the pipeline's threads to a client, and cancels its work when the client leaves."""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from aiohttp import web

from ragserve.pipeline import RagPipeline
from ragserve.records import Answer, Message, SearchMode, Source
from ragserve.server.http.errors import HttpError, as_http_error
from ragserve.server.http.keys import Caller
from ragserve.server.http.wire import dropping_stalled_reader, json_response
from ragserve.server.metrics import Metrics
from ragserve.server.question_log import QuestionLog
from ragserve.units import KIB

HEARTBEAT_S = 15.0
_PASSAGE_BYTES, _PIECE_BYTES = 8 * KIB, 100  # Of a response, for as long as a slow reader has not read it.
_NEED_NO_SOURCES = ("chat", "greeting", "documents", "computed")


@dataclass(frozen=True)
class Reasoning:
    text: str


Event = tuple[Source, ...] | Reasoning | str | Answer | HttpError
"""The sources, then pieces of any reasoning, then pieces of text, and last the whole answer or what went wrong."""


@dataclass(frozen=True)
class Asking:
    caller: Caller
    text: str
    history: Sequence[Message]
    overrides: Mapping[str, Any]
    retrieve: bool = True
    schema: dict[str, Any] | None = None


class Answers:
    """The event loop owns this state. Workers only post to a queue, so no reader can hold up a pass."""

    def __init__(self, pipeline: RagPipeline, metrics: Metrics, log: QuestionLog) -> None:
        self._pipeline = pipeline
        self._metrics, self._log = metrics, log
        self._pending: set[Future[Answer]] = set()

    async def search(self, question: Asking, mode: SearchMode = "hybrid") -> list[Source]:
        """Its passages, with no answer."""
        given = {"history": question.history, "scope": question.caller.scope, **question.overrides}
        question.caller.hold(self._pipeline.settings.for_question(question.overrides).top_k * _PASSAGE_BYTES)
        sources = await asyncio.wrap_future(self._pipeline.submit_search(question.text, mode=mode, **given))
        self._log.note(question.caller.name, question.text, "searched", sources)
        return list(question.caller.shown(sources))

    async def whole(self, question: Asking) -> Answer:
        with self._submitted(question) as events:
            while not isinstance(event := await events.get(), Answer):
                if isinstance(event, HttpError):
                    raise event
            return event

    async def stream(
        self, request: web.Request, question: Asking, render: Callable[[Event], str]
    ) -> web.StreamResponse:
        """Sends each event as `render` writes it. Headers wait for the first, so that a refusal keeps its status."""
        with self._submitted(question) as events:
            event: Event | None = await events.get()
            if isinstance(event, HttpError):
                raise event
            if isinstance(event, tuple):  # The answer repeats the sources.
                question.caller.cover(2 * len(json_response(event).text or ""))
            response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
            await response.prepare(request)
            while True:
                async with dropping_stalled_reader(request):
                    await response.write((("" if event is None else render(event)) or ": waiting\n\n").encode())
                if isinstance(event, Answer | HttpError):
                    return response
                event = None
                with suppress(TimeoutError):
                    async with asyncio.timeout(HEARTBEAT_S):
                        event = await events.get()

    async def cancel_all(self, app: web.Application) -> None:
        for future in list(self._pending):
            future.cancel()

    @contextmanager
    def _submitted(self, question: Asking) -> Iterator[asyncio.Queue[Event]]:
        settings = self._pipeline.settings.for_question(question.overrides)
        tokens = min(settings.reply_tokens, self._pipeline.settings.max_context)
        question.caller.hold(settings.top_k * _PASSAGE_BYTES + tokens * _PIECE_BYTES)
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[Event] = asyncio.Queue()  # Holds one answer at most, which max_tokens bounds.

        def post(event: Event) -> None:
            with suppress(RuntimeError):  # A worker may outlive the loop by a token.
                loop.call_soon_threadsafe(events.put_nowait, event)

        future = self._pipeline.submit(
            question.text,
            history=question.history,
            retrieve=question.retrieve,
            scope=question.caller.scope,
            schema=question.schema,
            on_sources=lambda sources: post(question.caller.shown(sources)),
            on_text=post,
            on_reasoning=lambda piece: post(Reasoning(piece)),
            **question.overrides,
        )
        future.add_done_callback(lambda done: post(self._ending(question, done)))
        self._pending.add(future)
        try:
            yield events
        finally:
            self._pending.remove(future)
            future.cancel()

    def _ending(self, question: Asking, future: Future[Answer]) -> Answer | HttpError:
        def unanswered(outcome: Literal["nothing_found", "cancelled", "failed"]) -> None:
            self._metrics.count_unanswered(outcome)
            self._log.note(question.caller.name, question.text, outcome)

        if future.cancelled():
            unanswered("cancelled")
            return HttpError(503, "the server stopped before the answer was complete; ask again", code="stopping")
        try:
            answer = future.result()
        except Exception as error:
            unanswered("failed")
            return as_http_error(error, question.caller)
        if not answer.sources and answer.explanation.kind not in _NEED_NO_SOURCES:
            unanswered("nothing_found")
        else:
            self._metrics.observe(answer)
            self._log.note(question.caller.name, question.text, "answered", answer.sources)
        return replace(answer, sources=question.caller.shown(answer.sources))
