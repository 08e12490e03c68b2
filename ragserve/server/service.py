"""The pipeline as one caller uses it: inside its folders and its lease, with each question counted and logged.

The event loop owns this state. Workers only post to a queue, so no reader can hold up a pass.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from aiohttp import web

from ragserve.memory import Lease
from ragserve.pipeline import RagPipeline
from ragserve.records import Answer, Scope
from ragserve.server.http import limits
from ragserve.server.http.admission import Admission
from ragserve.server.http.keys import NOBODY, Caller
from ragserve.server.http.wire import Events, HttpError
from ragserve.server.metrics import Metrics
from ragserve.server.question_log import Outcome, QuestionLog
from ragserve.units import KIB

T = TypeVar("T")

PASSAGE_BYTES, _PIECE_BYTES = 8 * KIB, 100  # Of a response, for as long as a slow reader has not read it.
_NEED_NO_SOURCES = ("chat", "greeting", "documents", "computed")


@dataclass(frozen=True)
class Service:
    """Each request has a copy with its own `caller` and `lease`, and shares the rest.

    `listing_tags` has for each scope a version of the index, and the ETag of the list of documents in it.
    """

    pipeline: RagPipeline
    admission: Admission
    log: QuestionLog
    metrics: Metrics
    listing_tags: dict[Scope, tuple[str, str]] = field(default_factory=dict)
    pending: set[Future[Answer]] = field(default_factory=set)
    caller: Caller = NOBODY
    lease: Lease | None = None

    @classmethod
    def open(cls, pipeline: RagPipeline) -> Self:
        admission, log = Admission(pipeline.settings.max_requests), QuestionLog(pipeline.settings.question_log)
        return cls(pipeline, admission, log, Metrics(pipeline.status, lambda: admission.in_flight))

    @contextmanager
    def leased(self, caller: Caller) -> Iterator[Self]:
        with self.pipeline.memory.take("requests", limits.LEAST_LEASE_BYTES) as lease:
            yield replace(self, caller=caller, lease=lease)

    def hold(self, size_bytes: int) -> None:
        """Comes before anything is made whose size the client chooses. It raises if the bytes cannot be had."""
        if self.lease is not None:
            self.lease.grow(size_bytes)

    def cover(self, response_bytes: int) -> None:
        """Counts a response that may be larger than was foreseen: as objects, as a body, and in the socket's buffer."""
        if self.lease is not None:
            self.lease.cover(limits.LEAST_LEASE_BYTES + 3 * response_bytes)

    async def look_up(self, method: Callable[..., T], *arguments: object, is_heavy: bool = False) -> T:
        """Calls a method of `Lookups` in its turn."""
        return await self.pipeline.lookups.in_turn(
            self.caller.scope, lambda lookups: method(lookups, *arguments), is_heavy=is_heavy
        )

    async def answer(self, question: str, overrides: Mapping[str, Any], **options: Any) -> Events:
        """The `sources`, pieces of any `reasoning` and of `text`, and the whole `answer`. Closing it stops the work."""
        settings = self.pipeline.settings.for_question(overrides)
        tokens = min(settings.reply_tokens, self.pipeline.settings.max_context)
        self.hold(settings.top_k * PASSAGE_BYTES + tokens * _PIECE_BYTES)
        loop = asyncio.get_running_loop()
        events: asyncio.Queue[tuple[str, Any] | None] = asyncio.Queue()  # One answer at most, which max_tokens bounds.

        def post(event: tuple[str, Any] | None) -> None:
            with suppress(RuntimeError):  # A worker may outlive the loop by a token.
                loop.call_soon_threadsafe(events.put_nowait, event)

        future = self.pipeline.submit(
            question,
            scope=self.caller.scope,
            on_sources=lambda sources: post(("sources", self.caller.shown(sources))),
            on_reasoning=lambda piece: post(("reasoning", piece)),
            on_text=lambda piece: post(("text", piece)),
            **options,
            **overrides,
        )
        future.add_done_callback(lambda _: self._record(question, future))
        future.add_done_callback(lambda _: post(None))
        self.pending.add(future)
        try:
            while event := await events.get():
                yield event
        finally:
            self.pending.remove(future)
            future.cancel()
        if future.cancelled():
            raise HttpError(503, "the server stopped before the answer was complete; ask again", code="stopping")
        yield "answer", replace(future.result(), sources=self.caller.shown(future.result().sources))

    async def cancel_all(self, app: web.Application) -> None:
        for future in list(self.pending):
            future.cancel()

    def _record(self, question: str, future: Future[Answer]) -> None:
        answer = None if future.cancelled() or future.exception() else future.result()
        if answer is None:
            outcome: Outcome = "cancelled" if future.cancelled() else "failed"
        elif answer.sources or answer.explanation.kind in _NEED_NO_SOURCES:
            outcome = "answered"
        else:
            outcome, answer = "nothing_found", None
        self.metrics.observe(outcome, answer)
        self.log.note(self.caller.name, question, outcome, answer.sources if answer else ())


async def whole(events: Events) -> Answer:
    async for _, data in events:
        last: Answer = data
    return last
