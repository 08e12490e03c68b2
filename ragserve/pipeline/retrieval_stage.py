"""The retrieval stage: it finds each question's passages, and hands its prompt to the generator.

Any thread may submit; one thread owns the rest.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from ragserve.compression import KEEP_FLOOR, kept_text
from ragserve.context import Context, ContextBuilder, ContextRequest
from ragserve.errors import KnowledgeBaseError
from ragserve.generation.protocol import Completion, Generator
from ragserve.memory import Account
from ragserve.memory.shares import generating_bytes, retrieving_bytes
from ragserve.pipeline.lanes import LIGHT_S, Job, Lanes
from ragserve.pipeline.prompt import INSTRUCTIONS, Prompt, fit_prompt
from ragserve.pipeline.request import Request
from ragserve.placement.adaptation import Upstream
from ragserve.placement.costs import RetrievalCosts
from ragserve.records import Explanation, IndexShape
from ragserve.retrieval import KnowledgeBase
from ragserve.threads import relay, settle

log = logging.getLogger(__name__)

T = TypeVar("T")
Prepared = tuple[Context, Prompt]

_WEIGHT = 0.2
_INDEX_CHECK_S = 2.0
_LIGHT_TOKENS = 2000  # Retrieved, by a question that is twice the usual.


@dataclass(eq=False)
class _Question:
    """A request, and what the stage has worked out for it so far."""

    request: Request
    need: ContextRequest | None = None


class RetrievalStage:
    """`index_failure` lasts only while the index cannot be read."""

    def __init__(
        self,
        knowledge: KnowledgeBase,
        builder: ContextBuilder,
        generator: Generator,
        system_prompt: str | None,
        account: Account,
    ) -> None:
        self.lanes = Lanes(account)
        self.index_failure: str | None = None
        self._knowledge, self._builder, self._generator = knowledge, builder, generator
        self._system_prompt = system_prompt
        costs = generator.costs()
        self._index = costs.planner.index if costs else IndexShape()
        self._costs = costs.planner.retrieval if costs else RetrievalCosts()
        self._index_checked_at = time.monotonic()

    @property
    def backlog(self) -> int:
        return len(self.lanes)

    def submit(self, request: Request) -> None:
        question, size_bytes = _Question(request), retrieving_bytes(self._generator.max_context)
        prepare, finish = partial(self._prepare, question), partial(self._finish, request)
        check = partial(self._check, question)
        self.lanes.add(Job(request.future, prepare, finish, size_bytes, request.looks_heavy, check, question))

    def submit_work(self, work: Callable[[], T], size_bytes: int, is_heavy: bool) -> Future[T]:
        """Runs `work` in its turn among the questions, with `size_bytes` to use. It may be unwound and run again."""
        future: Future[T] = Future()

        def finish(result: T) -> int:
            settle(future, result)
            return 0

        self.lanes.add(Job(future, work, finish, size_bytes, is_heavy))
        return future

    def step(self) -> bool:
        """Returns whether there may be more to do."""
        self._check_index()
        self._publish()
        has_run = self.lanes.step()
        self._publish()
        return has_run

    def prompt_for(self, request: Request, context: Context) -> Prompt:
        """The messages that the model reads for this context."""
        if context.reply is not None:
            return Prompt([], (), ())
        instructions = self._system_prompt or (INSTRUCTIONS if request.retrieve else None)
        history, max_tokens = request.history, request.settings.reply_tokens
        return fit_prompt(self._generator, instructions, history, context, request.question, max_tokens)

    def _check(self, question: _Question) -> None:
        self._check_generator()
        need = question.request.for_context(
            self._generator.count_tokens, self._generator.max_context, self._system_prompt
        )
        question.need = need if question.request.retrieve else None

    def _check_generator(self) -> None:
        if failure := self._generator.failure():
            raise copy(failure)

    def _prepare(self, question: _Question) -> Prepared:
        request, need, started, work = question.request, question.need, time.perf_counter(), _stopwatch()
        request.wait_s = started - request.submitted_at
        context = self._builder.build(need) if need else Context(Explanation())
        if context.retrieved_tokens and context.explanation.kind == "fact" and not request.looks_heavy:
            expected_s = self._costs.score_s(context.retrieved_tokens, KEEP_FLOOR)
            self._costs = self._costs.slower(score=_smoothed(work() / expected_s))
        prompt = self.prompt_for(request, context)
        request.kept_tokens = sum(self._generator.count_tokens([kept_text(source) for source in prompt.sources]))
        request.retrieve_s, request.compress_s = context.search_s, time.perf_counter() - started - context.search_s
        return context, prompt

    def _finish(self, request: Request, prepared: Prepared) -> int:
        self._publish(leaving=1)
        self._hand_over(request, *prepared)
        tokens = prepared[1].tokens + request.settings.reply_tokens
        return generating_bytes(min(tokens, self._generator.max_context))

    def _hand_over(self, request: Request, context: Context, prompt: Prompt) -> None:
        try:
            self._check_generator()
            if request.on_sources is not None:
                request.on_sources(prompt.sources)
            if context.reply is not None:
                request.emit(context.reply)
                settle(request.future, request.answer(context, prompt, Completion(context.reply, "stop", 0, 0, 0, 0.0)))
                return
            generating = self._generator.submit(prompt.messages, request.sampling, request.emit, request.on_reasoning)
        except Exception as error:
            settle(request.future, error)
            return
        relay(generating, request.future, lambda completion: request.answer(context, prompt, completion))

    def _check_index(self) -> None:
        if time.monotonic() - self._index_checked_at < _INDEX_CHECK_S:
            return
        self._index_checked_at = time.monotonic()
        try:
            self._index = self._knowledge.index.shape()
        except KnowledgeBaseError as error:
            if self.index_failure is None:
                log.error("The index cannot be read: %s", error)
            self.index_failure = str(error)
        else:
            if self.index_failure is not None:
                log.warning("The index can be read again")
            self.index_failure = None

    def _publish(self, leaving: int = 0) -> None:
        """Tells the planner what is coming, and what retrieval costs."""
        self.lanes.light_s = max(LIGHT_S, self._costs.score_s(_LIGHT_TOKENS, KEEP_FLOOR))
        self._generator.expect(Upstream(max(self.backlog - leaving, 0), self._index, self._costs))


def _stopwatch() -> Callable[[], float]:
    """Counts this thread's own time, which waiting for a core that generation holds does not inflate."""
    started = time.thread_time()
    return lambda: time.thread_time() - started


def _smoothed(surprise: float) -> float:
    return float(min(max(surprise, 0.25), 4.0) ** _WEIGHT)
