"""The retrieval stage finds each question's passages, and hands its prompt to the generator. Any thread may submit."""

import asyncio
import logging
import time
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from functools import partial

from ragserve.compression import Compressor, kept_text
from ragserve.context import Context, ContextBuilder, ContextRequest
from ragserve.errors import CancelledError, KnowledgeBaseError
from ragserve.generation.protocol import Generator
from ragserve.memory import Account
from ragserve.memory.shares import generating_bytes, retrieving_bytes
from ragserve.pipeline.computed import Computation
from ragserve.pipeline.lanes import Job, Lanes
from ragserve.pipeline.prompt import INSTRUCTIONS, Prompt, fit_prompt
from ragserve.pipeline.request import Request
from ragserve.pipeline.steps import Steps
from ragserve.placement.adaptation import Upstream
from ragserve.records import Explanation, FailedPart
from ragserve.retrieval import KnowledgeBase
from ragserve.threads import Check, LoopThread, relay, settle

log = logging.getLogger(__name__)

INDEX_CHECK_S = 2.0


class RetrievalStage:
    """`model` is the generator's name. Work of several steps runs as a coroutine on `loop`."""

    def __init__(
        self,
        knowledge: KnowledgeBase,
        compressor: Callable[[Check], Compressor],
        builder: Callable[[Check], ContextBuilder],
        generator: Generator,
        model: str,
        system_prompt: str | None,
        account: Account,
    ) -> None:
        self.knowledge, self.compressor, self.generator, self.model = knowledge, compressor, generator, model
        self._builder, self._system_prompt, self.loop = builder, system_prompt, LoopThread("the pipeline")
        self._shape, self._index_checked_at = knowledge.index.shape(), time.monotonic()
        self._index_failure: str | None = None  # It lasts only while the index cannot be read.
        self.lanes = Lanes(account, self._tend)

    @property
    def failure(self) -> tuple[FailedPart | None, str | None]:
        """The part that stops answers being given, and why."""
        parts: dict[FailedPart, object] = {
            "retrieval": self.lanes.failure,
            "generator": self.generator.failure(),
            "index": self._index_failure,
        }
        return next(((part, str(cause)) for part, cause in parts.items() if cause), (None, None))

    def submit(self, request: Request) -> None:
        """Every question starts as light work, so that a refusal never waits behind heavy work."""
        size_bytes = self._bytes_for(request)

        def admit(check: Check) -> int:
            self._check_generator()
            need = request.for_context(self.generator.count_tokens, self.generator.max_context, self._system_prompt)
            if not request.is_heavy:
                return self._answer(request, need, check)
            self.lanes.add(Job(request.future, partial(self._answer, request, need), size_bytes, is_heavy=True))
            return 0

        self.lanes.add(Job(request.future, admit, size_bytes))
        self._publish(len(self.lanes))

    def close(self) -> None:
        self.lanes.close()
        self.loop.close()

    def prompt_for(self, request: Request, context: Context) -> Prompt:
        """The messages that the model reads for this context."""
        if context.reply is not None:
            return Prompt([], context.sources, ())
        instructions = self._system_prompt or (INSTRUCTIONS if request.retrieve else None)
        history, max_tokens = request.history, request.settings.reply_tokens
        return fit_prompt(self.generator, instructions, history, context, request.question, max_tokens)

    def _answer(self, request: Request, need: ContextRequest, check: Check) -> int:
        """Returns the bytes that the request keeps while its answer is generated."""
        started = time.perf_counter()
        request.wait_s = started - request.submitted_at
        context = self._builder(check).build(need) if request.retrieve else Context(Explanation())
        request.retrieve_s, request.compress_s = context.search_s, time.perf_counter() - started - context.search_s
        if not (context.table or context.may_be_a_set):
            return self._reply(request, context, check)
        computing = self.loop.submit(self._compute(request, context))
        request.future.add_done_callback(lambda _: computing.cancel())
        return 0

    async def _compute(self, request: Request, context: Context) -> None:
        try:
            steps = Steps(self, request.scope, request.submitted_at, on_filled=request.forms.append)
            reply = partial(self._reply, request, await Computation(steps, context, request.settings.where).run())
            self.lanes.add(Job(request.future, reply, self._bytes_for(request), asked_at=request.submitted_at))
        except Exception as error:
            settle(request.future, error)
        except asyncio.CancelledError:
            settle(request.future, CancelledError("the request was cancelled"))

    def _reply(self, request: Request, context: Context, check: Check) -> int:
        if context.computed and request.sampling.schema is None:
            context = replace(context, reply=context.computed)
        prompt = self.prompt_for(request, context)
        request.kept_tokens = sum(self.generator.count_tokens([kept_text(source) for source in prompt.sources]))
        check()
        self._check_generator()
        self._publish(max(len(self.lanes) - 1, 0))
        if request.on_sources is not None:
            request.on_sources(prompt.sources)
        if (reply := context.reply or request.refusal(context)) is not None:
            settle(request.future, request.reply(context, prompt, reply))
            return 0
        generating = self.generator.submit(prompt.messages, request.sampling, request.emit, request.on_reasoning)
        relay(generating, request.future, partial(request.answer, context, prompt))
        tokens = min(prompt.tokens + request.settings.reply_tokens, self.generator.max_context)
        return generating_bytes(tokens) + request.grammar_bytes

    def _bytes_for(self, request: Request) -> int:
        return retrieving_bytes(self.generator.max_context) + request.grammar_bytes

    def _check_generator(self) -> None:
        if failure := self.generator.failure():
            raise copy(failure)

    def _tend(self, backlog: int) -> None:
        self._publish(backlog)
        if time.monotonic() - self._index_checked_at < INDEX_CHECK_S:
            return
        self._index_checked_at = time.monotonic()
        try:
            self._shape = self.knowledge.index.shape()
        except KnowledgeBaseError as error:
            if self._index_failure is None:
                log.error("The index cannot be read: %s", error)
            self._index_failure = str(error)
        else:
            if self._index_failure is not None:
                log.warning("The index can be read again")
            self._index_failure = None

    def _publish(self, backlog: int) -> None:
        """Tells the planner what is coming."""
        self.generator.expect(Upstream(backlog, self._shape))
