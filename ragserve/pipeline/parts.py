"""Opens each of a pipeline's parts at first need, and closes them all. Any thread may call it."""

import gc
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from ragserve.compression import Compressor, load_scorer
from ragserve.config import Settings
from ragserve.context import ContextBuilder
from ragserve.errors import BudgetError, CancelledError
from ragserve.generation.protocol import Generator, estimate_tokens
from ragserve.index.embedder import encoder_of
from ragserve.index.folder import Index
from ragserve.index.words import forget_texts
from ragserve.ingest import Editor
from ragserve.ingest.gpu import GpuEmbedding
from ragserve.memory import heap
from ragserve.memory.keeper import RamKeeper
from ragserve.memory.shares import shares_for
from ragserve.pipeline.profile_file import Setup, read_profile
from ragserve.pipeline.stage import RetrievalStage
from ragserve.placement.budget import ceiling, host_memory, tune_threads
from ragserve.placement.costs import RetrievalCosts
from ragserve.placement.planner import Planner
from ragserve.records import EVERYTHING, Progress, Query
from ragserve.retrieval import KnowledgeBase
from ragserve.threads import Check, carry_on

if TYPE_CHECKING:
    from ragserve.models.chat import ChatFormat
    from ragserve.weights.fetching import Checkpoint


class Components:
    """torch and transformers take seconds to import, so each is imported where it is first needed."""

    def __init__(self, settings: Settings, progress: Progress) -> None:
        tune_threads()
        heap.bound_libraries()
        self.running: RetrievalStage | None = None
        self.open_knowledge: KnowledgeBase | None = None
        self._editor: Editor | None = None
        self._ram = RamKeeper(shares_for(settings.max_requests, settings.max_context), self._shed_caches)
        self._card = GpuEmbedding(settings)
        self.memory = self._ram.account
        self._settings, self._progress = settings, progress
        self._profile = read_profile(settings.profile)
        self._lock = threading.RLock()
        self._loading_scorer = threading.Lock()
        self._closing = ExitStack()
        self._closed = False
        self._checkpoint = cache(self._open_checkpoint)
        self.chat = cache(self._load_chat)
        self._scorer = cache(lambda: load_scorer(settings.scorer, progress))
        self._compressor = Compressor(self.score, self.count_tokens)

    def knowledge(self, create: bool = False, any_embedder: bool = False) -> KnowledgeBase:
        if self.open_knowledge is not None:  # Without the lock, which loading holds for long.
            return self.open_knowledge
        with self._lock:
            self._check_open()
            if self.open_knowledge is None:
                settings, progress = self._settings, self._progress
                embedder = None if any_embedder else settings.embedder
                index = Index.open(settings.index, embedder=embedder, create=create, progress=progress)
                self._editor = Editor(index, self._ram, self._card)
                self._editor.recover(progress)
                self._closing.callback(index.close)
                self._closing.callback(self._editor.close)
                self.open_knowledge = KnowledgeBase(index)
            return self.open_knowledge

    def editor(self, create: bool = False, any_embedder: bool = False) -> Editor:
        self.knowledge(create, any_embedder)
        editor = self._editor
        self._check_open()
        assert editor is not None
        return editor

    def builder(self, check: Check = carry_on) -> ContextBuilder:
        return ContextBuilder(self.knowledge(), self.compressor(check), check)

    def compressor(self, check: Check = carry_on) -> Compressor:
        return self._compressor.checked(check, partial(self.score, check=check))

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        if self.running is None and self._settings.generator_url:  # `model` may be only that server's name for it.
            return estimate_tokens(texts)
        return (self.running.generator if self.running else self.chat()).count_tokens(texts)

    def bound_memory(self) -> None:
        """Where the generator has not been loaded, shares out `ram` among the rest."""
        if not self._ram.is_started:
            with self._lock:
                if not self._ram.is_started:
                    if self._settings.ram is not None:
                        self.knowledge().index.warm_up()
                    self._share_without_plan(self._settings.max_context, is_serving=False)

    def start(self, create_index: bool) -> RetrievalStage:
        if self.running is not None:
            return self.running
        with self._lock:
            self._check_open()
            if self.running is None:
                knowledge = self.knowledge(create_index)
                generator, model = self._connect() if self._settings.generator_url else self._load(knowledge)
                self._closing.callback(generator.close)
                prompt = self._settings.system_prompt
                self.running = RetrievalStage(
                    knowledge, self.compressor, self.builder, generator, model, prompt, self.memory
                )
                self._closing.callback(self.running.close)
            return self.running

    def close(self) -> None:
        self._closed = True
        if (editor := self._editor) is not None:  # Without the lock, for which a change may be waiting.
            editor.close()
        with self._lock:
            had_models = self._ram.is_started
            self._closing.close()
            self._ram.close()
            self.running = self.open_knowledge = self._editor = None
            for loaded in (self._scorer, self.chat, self._checkpoint):
                loaded.cache_clear()
        if had_models:
            forget_texts()
            gc.collect()
            heap.trim()

    def _shed_caches(self) -> None:
        forget_texts()
        if (knowledge := self.open_knowledge) is not None:
            knowledge.cache.keep_only(())

    def _share_without_plan(self, context_tokens: int, *, is_serving: bool) -> None:
        knowledge, settings = self.knowledge(), self._settings
        ram_bytes = ceiling("ram", settings.ram, *host_memory())
        shares = shares_for(settings.max_requests, context_tokens)
        activation_bytes = self._activation_bytes(is_serving) if is_serving or settings.ram is not None else 0
        knowledge.cache.resize(self._ram.start_without_plan(ram_bytes, shares, activation_bytes, is_serving=is_serving))

    def _activation_bytes(self, is_serving: bool) -> int:
        """The helper models' weights show in what the process holds. Each also computes one batch at a time."""
        encoder = encoder_of(self.knowledge().index.warm_up())
        return (encoder.work_bytes if encoder else 0) + ((self._scorer().work_bytes or 0) if is_serving else 0)

    def _check_open(self) -> None:
        if self._closed:
            raise CancelledError("the pipeline has been closed; make a new one")

    def score(self, pairs: Sequence[tuple[str, str]], check: Check = carry_on) -> Sequence[float]:
        with self._loading_scorer:
            scorer = self._scorer()
        return scorer(pairs, check)

    def _load_chat(self) -> "ChatFormat":
        from ragserve.models.source import chat_format

        return chat_format(self._checkpoint())

    def _open_checkpoint(self) -> "Checkpoint":
        from ragserve.weights.fetching import open_checkpoint

        return open_checkpoint(self._settings.model, self._progress)

    def _connect(self) -> tuple[Generator, str]:
        from ragserve.generation.remote import RemoteGenerator

        settings = self._settings
        key = settings.generator_key.get_secret_value() if settings.generator_key else None
        self.knowledge().index.warm_up()
        self.score([("question", "sentence")])
        generator = RemoteGenerator.connect(
            str(settings.generator_url),
            key,
            settings.model,
            settings.max_context,
            is_named="model" in settings.model_fields_set,
        )
        try:
            self._share_without_plan(generator.max_context, is_serving=True)
        except BudgetError:
            generator.close()
            raise
        return generator, generator.model

    def _load(self, knowledge: KnowledgeBase) -> tuple[Generator, str]:
        settings, progress = self._settings, self._progress
        progress("Starting", 0, 0)
        from ragserve.device import open_device
        from ragserve.generation.loading import load_engine, measure_budget
        from ragserve.generation.local import LocalGenerator
        from ragserve.generation.probe import probe, warm_up
        from ragserve.generation.schema import TRIE_TOKEN_BYTES
        from ragserve.models.source import ModelSource, open_draft

        device = open_device(settings.device, settings.kernels, settings.gpu_memory is not None)
        source = ModelSource.of(self._checkpoint(), settings.max_context, settings.quantize, settings.kv_bits == 8)
        chat = self.chat()
        draft = open_draft(settings.draft_model, source, chat, progress) if settings.draft_model else None
        warm_up(device, source.architecture, draft.architecture if draft else None)
        shape, index = source.shape(device), knowledge.index.shape()
        profile = self._profile.if_made_for(Setup.of(settings, device.name, index))
        machine = profile.machine or probe(device, source.architecture, source.checkpoint.local_file, progress)

        # Everything runs once first, so that what it takes is measured and not guessed.
        knowledge.cache.resize(0)
        embedder = knowledge.index.warm_up()
        with knowledge.view(EVERYTHING) as view:
            view.find([Query("question")])
        self.score([("question", "sentence")])
        progress("Starting", 1, 1)
        budget = measure_budget(device, shape, settings.ram, settings.gpu_memory, settings.max_requests)
        later_bytes = self._activation_bytes(is_serving=True) + TRIE_TOKEN_BYTES * chat.backend.get_vocab_size()
        budget = replace(budget, reserved_ram_bytes=budget.reserved_ram_bytes + later_bytes)
        planner = Planner(shape, machine, budget, index, profile.retrieval or RetrievalCosts(), profile.tuning)
        planner = self._card.set_aside(planner, embedder)
        generator = LocalGenerator(chat, *load_engine(source, device, planner, progress, draft))
        generator.share_ram_with(knowledge.cache.resize)
        self.editor().queue.shares_cores = budget.gpu_bytes is None
        self._ram.start(budget.ram_bytes, shares_for(settings.max_requests, shape.max_context), generator)
        return generator, settings.model
