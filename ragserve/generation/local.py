"""Generation in this process: messages in, text out, over an engine that runs on its own thread."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace

from ragserve.errors import CancelledError, GeneratorError, RagserveError, UsageError
from ragserve.generation.engine import Engine
from ragserve.generation.protocol import Completion, Generator, GeneratorStatus, OnText, unheard
from ragserve.generation.running.runner import DeviceRunner
from ragserve.generation.scheduling import sequence
from ragserve.generation.schema import Grammars, check_reply, read_schema
from ragserve.generation.text import TokenReply
from ragserve.models.chat import ChatFormat
from ragserve.placement.adaptation import Upstream
from ragserve.placement.layout import Tier
from ragserve.placement.planner import Planner
from ragserve.records import FinishReason, Message, Sampling
from ragserve.threads import Worker, relay

log = logging.getLogger(__name__)


class LocalGenerator(Generator):
    """It is also the `Lender` from which the rest of the pipeline borrows RAM."""

    background_requests = 24

    def __init__(self, chat: ChatFormat, engine: Engine, runner: DeviceRunner) -> None:
        self.engine = engine
        self.max_context = engine.adapter.context_limit
        self._chat, self._runner, self._grammars = chat, runner, Grammars(chat)
        self.lendable_bytes = engine.adapter.planner.lendable_bytes(self.max_context)
        self._worker = Worker("generation", self.engine.step, self._died)

    def status(self) -> GeneratorStatus:
        engine, adapter = self.engine, self.engine.adapter
        pages = engine.scheduler.states.pages.in_use
        return GeneratorStatus(adapter.plan, adapter.changes, *engine.backlog, engine.counters, pages)

    def failure(self) -> RagserveError | None:
        return self.engine.failure

    def expect(self, upstream: Upstream) -> None:
        self.engine.expect(upstream)

    def share_ram_with(self, resize_cache: Callable[[int], None]) -> None:
        """The index's cache is resized as the plan changes, and at once, since weights may take its place."""
        adapter = self.engine.adapter
        adapter.on_change = lambda placement: resize_cache(placement.index_bytes)
        adapter.on_change(adapter.placement)

    def idle_bytes(self) -> int:
        adapter = self.engine.adapter
        return max(adapter.planner.spare_bytes(adapter.placement)[Tier.RAM], 0)

    def lend(self, size_bytes: int) -> None:
        self.engine.lend(size_bytes)
        self._worker.wake()

    def is_vacating(self) -> bool:
        if self.engine.failure is not None:
            raise self.engine.failure
        return not self.engine.loan[1].is_set()

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return self._chat.count_tokens(texts)

    def prompt_tokens(self, messages: Sequence[Message]) -> int:
        return len(self._chat.encode(messages))

    def submit(
        self, messages: Sequence[Message], sampling: Sampling, on_text: OnText, on_reasoning: OnText = unheard
    ) -> Future[Completion]:
        chat, prompt = self._chat, self._chat.prompt(messages, sampling.reasoning_effort)
        if len(prompt) >= self.max_context:
            raise UsageError(f"the prompt has {len(prompt)} tokens, and at most {self.max_context - 1} fit; shorten it")
        opened, schema = chat.opening(prompt), None if sampling.schema is None else read_schema(sampling.schema)
        grammar = None if schema is None else self._grammars.start(schema, opened, sampling.reasoning_effort != "none")
        reply = TokenReply(chat, opened, () if grammar else sampling.stop + chat.stop, on_text, on_reasoning)

        def on_token(token: int) -> bool:
            ended = token in chat.end_tokens or reply.push(token)
            if reply.has_reasoned and not reply.is_answering:
                uncounted = min(request.output_tokens, sampling.reasoning_tokens)
                request.sampling = replace(sampling, max_tokens=sampling.max_tokens + uncounted)
            return ended

        request = sequence.Sequence(prompt, sampling, on_token, grammar)
        for token in request.forced()[: min(sampling.max_tokens, self.max_context - len(prompt)) - 1]:
            request.append(token)  # It shares the prompt's pass, which must have a token left to give.

        def completion(finish_reason: FinishReason) -> Completion:
            reply.flush()
            if schema is not None and finish_reason == "stop":
                check_reply(reply.text, schema)
            wait_s = (request.started_at or request.arrived_at) - request.arrived_at
            return Completion(
                reply.text, finish_reason, len(prompt), request.output_tokens, request.passes, wait_s, reply.reasoning
            )

        future: Future[Completion] = Future()
        relay(request.future, future, completion)
        self.engine.submit(request)
        self._worker.wake()
        return future

    def restart(self, planner: Planner) -> None:
        """Changes to another configuration without loading the model again. No request may be under way."""
        self._worker.stop()
        self.engine.adapter.restart(planner)
        self.engine.scheduler.retune(planner.tuning)
        self.engine.load()
        self._worker = Worker("generation", self.engine.step, self._died)

    def close(self) -> None:
        self._runner.interrupt()
        self._worker.stop()
        self.engine.fail(CancelledError("the pipeline has been closed"))
        self._runner.close()

    def _died(self, error: BaseException) -> None:
        if not isinstance(error, CancelledError):
            log.error("Generation has stopped: %s", error, exc_info=None if isinstance(error, RagserveError) else error)
            error = GeneratorError(f"generation has stopped: {error}")
        self.engine.fail(error)
