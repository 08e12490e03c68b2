"""`RagPipeline`. Every way of asking is a view of `submit`."""

import asyncio
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue
from typing import IO, Any, Self

from pydantic import BaseModel

from ragserve.computing.fields import Fields, read_fields
from ragserve.config import QuestionSettings, Settings, validated
from ragserve.context import Context
from ragserve.errors import CancelledError, UsageError
from ragserve.generation.protocol import GeneratorStatus
from ragserve.index.database import DATABASE_FILE
from ragserve.ingest import Editor, SyncOptions, preview
from ragserve.memory.heap import rss_bytes
from ragserve.paths import at_home
from ragserve.pipeline.extraction import Extraction
from ragserve.pipeline.lookups import Lookups
from ragserve.pipeline.parts import Components
from ragserve.pipeline.request import History, Request, read_history
from ragserve.pipeline.steps import Steps
from ragserve.records import (
    EVERYTHING,
    Answer,
    Backlog,
    DocumentInfo,
    Extracted,
    IndexInfo,
    IngestReport,
    JsonSchema,
    Progress,
    Scope,
    SearchMode,
    Source,
    Status,
    Task,
    Where,
    no_progress,
)
from ragserve.retrieval import Original

PathLike = str | os.PathLike[str]


class RagPipeline:
    """Answers questions about an index of documents. Any thread may call it, and calls made at once share passes.

    Keywords are settings, and `config` is a TOML file of more. Nothing is loaded until it is needed. Methods that
    take `**overrides` accept `top_k`, `keep`, `where` and the sampling settings for that call alone, and
    `scope`, which hides every document outside its folders.
    """

    def __init__(self, config: PathLike | None = None, *, progress: Progress = no_progress, **settings: Any) -> None:
        self.settings = Settings.load(None if config is None else Path(config), **settings)
        self.parts, self._progress = Components(self.settings, progress), progress
        self.memory, self.lookups = self.parts.memory, Lookups(self.parts, self.settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stops the questions and changes under way, waits for them, and frees all memory."""
        self.parts.close()

    def load(self) -> None:
        """Loads the models now, and not at the first question. Makes an empty index if there is none."""
        self.parts.start(create_index=not self.settings.read_only)

    async def ready(self) -> None:
        """Returns once `submit` has nothing left to load, and so will not hold up an event loop."""
        if self.parts.running is None:
            await asyncio.to_thread(self.parts.start, create_index=False)

    def ingest(
        self, *paths: PathLike, dry_run: bool = False, force: bool = False, restore: bool = True
    ) -> IngestReport:
        """Brings the index in line with these files and folders, or with none, with all that it remembers.

        `dry_run` only lists the `changes`. `force` checks every file afresh, and removes what is missing however much
        that is. Without `restore`, what `remove` dropped from inside the paths stays out.
        """
        settings, places = self.settings, _places(paths, must_exist=True)
        options = SyncOptions(settings.exclude, settings.encoding, force, "all" if restore else "named")
        if dry_run:
            return preview(settings.index.resolve(), places, options, self._progress)
        return self._bounded_editor(create=bool(places)).ingest(places, options, self._progress)

    def watch(self, *paths: PathLike) -> IngestReport:
        """Ingests without `restore`, and then follows the same paths until the pipeline is closed."""
        has_index = (self.settings.index / DATABASE_FILE).exists()  # A share may be mounted later.
        places = _places(paths, must_exist=not has_index)
        options = SyncOptions(self.settings.exclude, self.settings.encoding, restore="named")
        return self._bounded_editor(create=bool(places)).watch(places, options, self._progress)

    def remove(self, *paths: PathLike) -> int:
        """Drops the documents at or below these paths from the index, and returns how many."""
        return self.parts.editor().remove(_as_paths(paths))

    def upload(
        self, name: str, content: IO[bytes], *, replace: bool = True, cancelled: threading.Event | None = None
    ) -> IngestReport:
        """Keeps `content` in the index's folder and indexes it, or does neither. A small one passes a large one."""

        def check() -> None:
            if cancelled and cancelled.is_set():
                raise CancelledError("the upload was stopped")

        encoding = None if self.settings.encoding == "auto" else self.settings.encoding
        return self._bounded_editor(create=True).upload(name, content, encoding, replace=replace, check=check)

    def remove_upload(self, name: str) -> int:
        return self.parts.editor().remove_upload(name)

    def back_up(self, destination: PathLike) -> None:
        """Copies the index, as of one moment, into a new folder. Others may read and change it meanwhile."""
        self.parts.editor().back_up(_as_paths([destination])[0], self._progress)

    def change_embedder(self, embedder: str) -> list[str]:
        """Embeds the stored passages with another model, and returns any warnings. It needs none of the files."""
        return self.parts.editor(any_embedder=True).change_embedder(embedder, self._progress)

    def version(self) -> str:
        """Changes whenever a document does. It costs one read of one row."""
        return self.parts.knowledge().index.version()

    def count(self, where: Where | list[str] = None, *, scope: Scope = EVERYTHING) -> int:
        """How many documents this glob, or any of these, selects."""
        with self.parts.knowledge().view(scope) as view:
            return view.count(validated(QuestionSettings, {"where": where}).where)

    def original(self, name: str, *, scope: Scope = EVERYTHING) -> Original | None:
        """The file behind the upload of this name, or else behind the document with this id, source or path."""
        with self.parts.knowledge().view(scope) as view:
            return view.original(name)

    def info(self) -> IndexInfo:
        """Describes the index, and reads all of it to verify it."""
        return self.parts.knowledge().index.info()

    def documents(self, *, scope: Scope = EVERYTHING) -> list[DocumentInfo]:
        with self.parts.knowledge().view(scope) as view:
            return view.listing()

    def search(
        self, question: str, *, mode: SearchMode = "hybrid", history: History = (), **overrides: Any
    ) -> list[Source]:
        """The best passages, without loading the generator."""
        request = self._request(question, history, overrides)
        return self.lookups.at_once(request.scope, lambda lookups: lookups.search([request], mode))[0]

    def search_many(
        self, questions: Iterable[str], *, mode: SearchMode = "hybrid", **overrides: Any
    ) -> list[list[Source]]:
        requests = [self._request(question, (), overrides) for question in _as_list(questions)]
        return self.lookups.at_once(_scope_in(overrides), lambda lookups: lookups.search(requests, mode))

    def context(self, question: str, *, history: History = (), **overrides: Any) -> list[Source]:
        """The passages that `ask` gives the model, without loading the generator."""
        return list(self.explain(question, history=history, **overrides).sources)

    def explain(self, question: str, *, history: History = (), **overrides: Any) -> Context:
        """The same passages, with the warnings that go with them and an account of how they were chosen."""
        request = self._request(question, history, overrides)
        sizing = self.count_tokens, self.lookups.most_tokens, self.settings.system_prompt
        return self.lookups.at_once(request.scope, lambda _: self.parts.builder().build(request.for_context(*sizing)))

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return self.parts.count_tokens(texts)

    def submit(
        self,
        question: str,
        *,
        history: History = (),
        retrieve: bool = True,
        schema: JsonSchema | type[BaseModel] | None = None,
        on_sources: Callable[[tuple[Source, ...]], None] | None = None,
        on_text: Callable[[str], None] | None = None,
        on_reasoning: Callable[[str], None] | None = None,
        **overrides: Any,
    ) -> Future[Answer]:
        """Starts on a question. Cancelling the future stops its work.

        `on_sources` is called once, then `on_reasoning` with each piece of any reasoning, and `on_text` with each of
        the answer. All run on a stage's thread: keep them quick. With a `schema`, a pydantic class or a JSON
        Schema, the text is JSON, and the answer has it `parsed`.
        """
        request = self._request(question, history, overrides)
        running = self.parts.start(create_index=False)
        if schema is not None:
            request.require(schema, running.generator.max_context)
        request.retrieve, request.on_sources, request.on_text = retrieve, on_sources, on_text
        request.on_reasoning = on_reasoning or request.on_reasoning
        request.submitted_at = time.perf_counter()  # Loading is no part of an answer's timings.
        running.submit(request)
        return request.future

    def ask(self, question: str, *, history: History = (), **overrides: Any) -> Answer:
        return _results([self.submit(question, history=history, **overrides)])[0]

    def ask_many(self, questions: Iterable[str], **overrides: Any) -> list[Answer]:
        """The answers, in the order of the questions."""
        return _results(self.submit(question, **overrides) for question in _as_list(questions))

    async def ask_async(self, question: str, *, history: History = (), **overrides: Any) -> Answer:
        await self.ready()
        return await asyncio.wrap_future(self.submit(question, history=history, **overrides))

    def stream(self, question: str, *, history: History = (), **overrides: Any) -> "AnswerStream":
        pieces: SimpleQueue[str | None] = SimpleQueue()
        future = self.submit(question, history=history, on_text=pieces.put, **overrides)
        future.add_done_callback(lambda _: pieces.put(None))
        return AnswerStream(pieces, future)

    def extract(self, fields: Fields, where: Where | list[str] = None, *, scope: Scope = EVERYTHING) -> list[Extracted]:
        """A row for each document, with a value for each field. It runs behind questions, and resumes if stopped.

        `fields` are like `["law=Which law governs it?", "years:integer=How many years does it last?"]`.
        """

        async def collect() -> list[Extracted]:
            extraction, rows = await self.extraction(asked, where, scope=scope), list[Extracted]()
            self._progress("Reading the documents", 0, extraction.documents)
            async with aclosing(extraction.rows()) as reading:
                async for row in reading:
                    rows.append(row)
                    task = Task("Reading the documents", row.name, extraction.left_s)
                    self._progress(task, extraction.done, extraction.documents)
            return rows

        asked = read_fields(fields)
        try:
            return self.parts.start(create_index=False).loop.run(collect())
        except futures.CancelledError:
            raise CancelledError("the pipeline has been closed") from None

    async def extraction(
        self, fields: Fields, where: Where | list[str] = None, *, scope: Scope = EVERYTHING
    ) -> Extraction:
        """The same, for any event loop: its `rows()` come one by one."""
        asked, where = read_fields(fields), self.settings.for_question({"where": where}).where
        await self.ready()
        steps = Steps(self.parts.start(create_index=False), _scope_in({"scope": scope}), time.perf_counter())
        return await Extraction.of(steps, asked, where)

    def status(self) -> Status:
        running, knowledge = self.parts.running, self.parts.open_knowledge
        generating = running.generator.status() if running else GeneratorStatus()
        counters = generating.counters
        if knowledge is not None:
            counters = replace(counters, partition_hits=knowledge.cache.hits, partition_misses=knowledge.cache.misses)
        routed = counters.expert_hits + counters.expert_misses
        failed, failure = running.failure if running else (None, None)
        return Status(
            model=running.model if running else self.settings.model,
            plan=generating.plan,
            changes=generating.changes,
            backlog=Backlog(len(running.lanes) if running else 0, generating.waiting, generating.running),
            counters=counters,
            kv_pages_in_use=generating.kv_pages_in_use,
            rss_bytes=rss_bytes(),
            failure=failure,
            failed=failed,
            leased_bytes={str(use): size_bytes for use, size_bytes in self.memory.taken.items()},
            expert_hit_rate=counters.expert_hits / routed if routed else None,
        )

    def _bounded_editor(self, create: bool) -> Editor:
        editor = self.parts.editor(create)
        self.parts.bound_memory()
        return editor

    def _request(self, question: str, history: History, overrides: dict[str, Any]) -> Request:
        settings = self.settings.for_question({name: value for name, value in overrides.items() if name != "scope"})
        return Request(question, read_history(history), settings, _scope_in(overrides))


class AnswerStream:
    """Iterate over it once for the pieces of the text; leaving early stops the work. Then `answer` has the rest."""

    def __init__(self, pieces: SimpleQueue[str | None], future: Future[Answer]) -> None:
        self._pieces, self._future = pieces, future

    def __iter__(self) -> Iterator[str]:
        try:
            yield from iter(self._pieces.get, None)
            self._future.result()
        finally:
            self._future.cancel()
            self._pieces.put(None)

    @property
    def answer(self) -> Answer:
        if self._future.cancelled():
            raise UsageError("the stream was left before its end, so it has no answer")
        return self._future.result()


def _results(asked: Iterable[Future[Answer]]) -> list[Answer]:
    started = []
    try:
        for future in asked:
            started.append(future)
        return [future.result() for future in started]
    finally:
        for future in started:  # After an error or Ctrl-C, the rest must not run on.
            future.cancel()


def _scope_in(overrides: dict[str, Any]) -> Scope:
    scope = overrides.get("scope", EVERYTHING)
    if not isinstance(scope, Scope):  # Not even None: a lookup that failed must not open the whole index.
        raise UsageError(f'scope is {scope!r}; give ragserve.Scope.of("folder", ...), or leave it out')
    return scope


def _places(paths: Sequence[PathLike], must_exist: bool) -> list[Path]:
    """A mistyped path must not make an index."""
    places = [at_home(path).absolute() for path in _as_paths(paths)] if paths else []
    if must_exist and places and not any(map(os.path.lexists, places)):
        raise UsageError(f"{paths[0]} does not exist; check the path, or use remove to drop it from the index")
    return places


def _as_paths(paths: Sequence[PathLike]) -> list[Path]:
    if not paths or not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in paths):
        raise UsageError("give one or more files or folders, each as its own argument")
    return [Path(path) for path in paths]


def _as_list(questions: Iterable[str]) -> list[str]:
    if isinstance(questions, str):
        raise UsageError("give a list of questions, not one string")
    return list(questions)
