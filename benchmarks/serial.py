"""The baseline of serial RAG: the stages take turns, so a batch is retrieved, then generated, and then the next."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any
from unittest.mock import patch

from ragserve import RagPipeline
from ragserve.profiler.profiling import local_generator
from ragserve.threads import relay


@contextmanager
def taking_turns(rag: RagPipeline, batch: int) -> Iterator[None]:
    """Inside, `rag.submit` works in batches of at most so many. Background work still yields to questions."""
    generator, submit = local_generator(rag), rag.submit
    generate = generator.submit
    arrived: SimpleQueue[tuple[Future, str, dict[str, Any]] | None] = SimpleQueue()
    held: list[tuple[Future, tuple[Any, ...]]] = []

    def enqueue(question: str, **options: Any) -> Future:
        arrived.put((future := Future(), question, options))
        return future

    def hold(*prompt: Any) -> Future:
        if prompt[1].is_background:
            return generate(*prompt)
        held.append((future := Future(), prompt))
        return future

    def run() -> None:
        for first in iter(arrived.get, None):
            others = min(arrived.qsize(), batch - 1)
            requests = [first, *(arrived.get() for _ in range(others))]
            for future, question, options in requests:
                relay(submit(question, **options), future, lambda answer: answer)
            while len(held) + sum(future.done() for future, *_ in requests) < len(requests):
                time.sleep(0.002)
            for future, prompt in held:
                relay(generate(*prompt), future, lambda completion: completion)
            held.clear()
            wait([future for future, *_ in requests])

    threading.Thread(target=run, daemon=True).start()
    with patch.object(rag, "submit", enqueue), patch.object(generator, "submit", hold):
        yield
    arrived.put(None)
