"""What the pipeline asks of a generator, whether it runs here or on another server."""

import math
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from ragserve.errors import RagserveError
from ragserve.placement.adaptation import Upstream
from ragserve.records import Counters, FinishReason, Message, Plan, PlanChange, Sampling

OnText = Callable[[str], None]

_ALONE = re.compile(r"[!-@\[-`{-~]")


def unheard(piece: str) -> None:
    """The `OnText` of a caller that does not listen."""


def estimate_tokens(texts: Sequence[str]) -> list[int]:
    """Generous counts for an unknown tokenizer: a token for each digit and sign, and for every three other bytes."""
    sizes = [(len(text.encode()), len(_ALONE.findall(text))) for text in texts]
    return [alone + math.ceil((size_bytes - alone) / 3) for size_bytes, alone in sizes]


@dataclass(frozen=True)
class Completion:
    text: str
    finish_reason: FinishReason
    prompt_tokens: int
    completion_tokens: int
    passes: int
    wait_s: float
    reasoning: str = ""


@dataclass(frozen=True)
class GeneratorStatus:
    plan: Plan | None = None
    changes: tuple[PlanChange, ...] = ()
    waiting: int = 0
    running: int = 0
    counters: Counters = field(default_factory=Counters)
    kv_pages_in_use: int = 0


class Generator(Protocol):
    """Any thread may call it. The defaults suit one whose queue is out of sight."""

    max_context: int
    background_requests: int = 2
    """How many such to give it at once. One that cannot put them last would keep people waiting behind more."""

    def status(self) -> GeneratorStatus:
        return GeneratorStatus()

    def failure(self) -> RagserveError | None:
        """What has stopped it for good, if anything has."""
        return None

    def expect(self, upstream: Upstream) -> None:
        """Hears what the stage before it has yet to hand over."""
        return

    def count_tokens(self, texts: Sequence[str]) -> list[int]: ...

    def prompt_tokens(self, messages: Sequence[Message]) -> int: ...

    def submit(
        self, messages: Sequence[Message], sampling: Sampling, on_text: OnText, on_reasoning: OnText = unheard
    ) -> Future[Completion]:
        """The future stays pending until it ends, so that cancelling it always stops the work.

        A `sampling.schema` is enforced, but the model is not shown it: `messages` must say what is wanted.
        """

    def close(self) -> None: ...
