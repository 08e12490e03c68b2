"""A pipeline with the real one's contract and no models. It echoes each question, a word at a time."""

import threading
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ragserve.config import QuestionSettings, Settings
from ragserve.documents import UnreadableError
from ragserve.errors import GeneratorError, UsageError
from ragserve.memory import Account
from ragserve.memory.shares import shares_for
from ragserve.records import (
    EVERYTHING,
    Answer,
    Backlog,
    Counters,
    DocumentInfo,
    IngestReport,
    Plan,
    Prediction,
    Source,
    Status,
    Timings,
    Usage,
)
from ragserve.units import GIB, MIB

PLAN = Plan(
    layers={"gpu": 10, "ram": 8, "disk": 6},
    partitions={"ram": 1, "disk": 0},
    kv_tokens={"gpu": 4096, "ram": 0, "disk": 0},
    gpu_bytes={"layers": GIB, "kv_cache": 512 * MIB},
    ram_bytes={"layers": GIB, "helper_models": 200 * MIB},
    gpu_budget_bytes=2 * GIB,
    ram_budget_bytes=3 * GIB,
    predicted=Prediction(2.0, 30.0, "disk"),
)


@dataclass
class Call:
    question: str
    history: list
    retrieve: bool
    settings: QuestionSettings
    future: Future


class FakePipeline:
    """While `generating` is clear, answers pause after their first word; while `ingesting` is, ingests pause."""

    def __init__(self, **settings):
        self.settings = Settings.load(**{"model": "acme/tiny", "port": 0} | settings)
        self.model = self.settings.model
        self.memory = Account(shares_for(self.settings.max_requests))
        self.calls = []
        self.texts = {}
        self.ingests = 0
        self.failure = None
        self.generating, self.ingesting = threading.Event(), threading.Event()
        self.generating.set()
        self.ingesting.set()

    def load(self):
        pass

    def upload(self, name, content, *, replace=True, cancelled=None):
        """Uploads as such are tested on a real index."""
        self.ingests += 1
        self.ingesting.wait()
        content.seek(0)
        if b"\0" in (data := content.read()):
            raise UnreadableError("unknown type", "it holds binary data")
        is_new = self._source(name) not in self.texts
        self.texts[self._source(name)] = data.decode()
        return IngestReport(int(is_new), int(not is_new), 0, 0, len(self.texts), (), ())

    def remove_upload(self, name):
        return int(self.texts.pop(self._source(name), None) is not None)

    def version(self):
        return str(hash(tuple(self.texts.items())))

    def documents(self, *, scope=EVERYTHING):
        inside = f"{self.settings.index.resolve()}/"
        return [
            DocumentInfo(source, 1, len(text), path=source.removeprefix(inside)) for source, text in self.texts.items()
        ]

    def _source(self, name):
        return str(self.settings.index.resolve() / "uploads" / name)

    def search(self, question, *, mode="hybrid", history=(), scope=EVERYTHING, **overrides):
        top_k = self.settings.for_question(overrides).top_k
        return [Source(source, None, text, 1.0, Path(source).stem) for source, text in self.texts.items()][:top_k]

    def submit_search(self, question, **options):
        (future := Future()).set_result(self.search(question, **options))
        return future

    def submit(
        self, question, *, history=(), retrieve=True, scope=EVERYTHING, on_sources, on_text, on_reasoning, **overrides
    ):
        if self.failure:
            raise GeneratorError(self.failure)
        call = Call(question, list(history), retrieve, self.settings.for_question(overrides), Future())
        self.calls.append(call)
        threading.Thread(target=self._answer, args=(call, on_sources, on_text, on_reasoning), daemon=True).start()
        return call.future

    def fail(self, reason):
        self.failure = reason
        for call in self.calls:
            with suppress(InvalidStateError):
                call.future.set_exception(GeneratorError(reason))

    def status(self):
        backlog = Backlog(0, 0, sum(not call.future.done() for call in self.calls))
        counters = Counters(passes=7, pass_tokens=70, prefetch_stall_s=0.5, partition_hits=3)
        return Status(self.model, PLAN, (), backlog, counters, 0, GIB, self.failure)

    def _answer(self, call, on_sources, on_text, on_reasoning):
        if call.question == "oversize":
            call.future.set_exception(UsageError("the question is longer than max_context"))
            return
        found = self.search(call.question, top_k=call.settings.top_k) if call.retrieve else []
        sources = tuple(replace(source, kept=((source.text.rfind("\n") + 1, len(source.text)),)) for source in found)
        on_sources(sources)
        reasoning = "" if call.settings.reasoning_effort == "none" else "Let me see."
        if reasoning:
            on_reasoning(reasoning)
        words = call.question.split(" ")
        pieces = [words[0], *(f" {word}" for word in words[1:])][: call.settings.max_tokens]
        for piece in pieces:
            on_text(piece)
            self.generating.wait()
            if call.future.done():
                return
        finish_reason = "stop" if len(pieces) == len(words) else "length"
        usage, timings = Usage(40, 20, len(pieces), len(pieces), 10), Timings(0.1, 0.2, 0.3, 0.7, 1.0)
        with suppress(InvalidStateError):
            call.future.set_result(
                Answer("".join(pieces), sources, finish_reason, (), usage, timings, reasoning=reasoning)
            )
