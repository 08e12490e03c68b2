"""Lets work of several steps be written as a coroutine. Each step takes its turn and its lease, as a question does."""

import asyncio
import json
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ragserve.computing.forms import Form, known
from ragserve.generation.protocol import Completion, unheard
from ragserve.generation.schema import grammar_bytes
from ragserve.memory.shares import generating_bytes, retrieving_bytes
from ragserve.pipeline.lanes import Job
from ragserve.records import Sampling, Scope
from ragserve.retrieval import IndexView
from ragserve.threads import Check, relay, settle

if TYPE_CHECKING:
    from ragserve.pipeline.stage import RetrievalStage

T = TypeVar("T")

_REASONING_TOKENS = 1024  # For a model that cannot be kept from it.
_LEAST_REPLY_TOKENS = 32


@dataclass(frozen=True)
class Steps:
    """Nothing is held between two steps, so none waits for its own memory. They keep the place of `asked_at`.

    `on_filled` hears what each form took.
    """

    stage: "RetrievalStage"
    scope: Scope
    asked_at: float
    is_background: bool = False
    on_filled: Callable[[Completion], None] = lambda completion: None

    @property
    def folder(self) -> Path:
        return self.stage.knowledge.index.folder

    def view(self, check: Check) -> AbstractContextManager[IndexView]:
        return self.stage.knowledge.view(self.scope, check)

    async def work(self, work: Callable[[Check], T], *, is_heavy: bool = False) -> T:
        return await self.fill(lambda check: known(work(check)), is_heavy=is_heavy)

    async def fill(self, prepare: Callable[[Check], Form[T]], *, is_heavy: bool = False) -> T:
        """What is read from the form, once the model has filled it in."""
        future: Future[T] = Future()
        generator = self.stage.generator

        def run(check: Check) -> int:
            form = prepare(check)
            tokens = generator.prompt_tokens(form.messages) if form.messages else 0
            if not 0 < tokens <= generator.max_context - _LEAST_REPLY_TOKENS:
                settle(future, form.read(None))
                return 0

            def read(completion: Completion) -> T:
                self.on_filled(completion)
                is_whole = completion.finish_reason == "stop"
                return form.read(json.loads(completion.text) if is_whole else None)

            sampling = Sampling(
                form.max_tokens,
                reasoning_tokens=_REASONING_TOKENS,
                cache_salt=self.scope.name,
                schema=dict(form.schema),
                is_background=self.is_background,
            )
            relay(generator.submit(form.messages, sampling, unheard), future, read)
            return generating_bytes(tokens + form.max_tokens) + grammar_bytes(dict(form.schema))

        since = time.perf_counter() if self.is_background else self.asked_at
        self.stage.lanes.add(Job(future, run, retrieving_bytes(generator.max_context), is_heavy, since))
        return await asyncio.wrap_future(future)
