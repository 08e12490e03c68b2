"""Contexts from the real embedder and scorer, with words for tokens."""

from functools import cache

import pytest

from harness.store import Store
from ragserve.compression import Compressor, load_scorer
from ragserve.config import DEFAULT_EMBEDDER, QuestionSettings, Settings
from ragserve.pipeline.context import ContextBuilder, Need
from ragserve.pipeline.prompt import write_messages
from ragserve.records import Message, no_progress
from ragserve.retrieval import database
from ragserve.retrieval.embedder import load_embedder
from ragserve.scope import EVERYTHING


class Drive:
    def __init__(self, root, files, embedder, compressor):
        for name, text in files.items():
            (root / "drive" / name).parent.mkdir(parents=True, exist_ok=True)
            (root / "drive" / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        database.create(root / "index")
        self.folder = root / "drive"
        self.index = Store(root / "index", DEFAULT_EMBEDDER, lambda _: embedder)
        self.report = self.index.ingest([self.folder])
        self._builder = ContextBuilder(self.index, compressor)

    def context(self, *turns, room_tokens=6000, is_idle=False, **settings):
        """The last of the turns is the question, and those before it are the user's and the assistant's by turns."""
        history = [Message(("user", "assistant")[number % 2], text) for number, text in enumerate(turns[:-1])]
        need = Need(turns[-1], history, QuestionSettings(**settings), room_tokens, EVERYTHING)
        return self._builder.build(need, is_cheap=lambda tokens: is_idle)

    def shown(self, *turns, **options):
        """What the model reads under a backlog. Alone, it must read the same sources, and no less of any."""
        busy, idle = (self.context(*turns, is_idle=is_idle, **options) for is_idle in (False, True))
        assert (busy.warnings, busy.reply) == (idle.warnings, idle.reply)
        for cut, uncut in zip(busy.sources, idle.sources, strict=True):
            assert all(any(a <= start and end <= b for a, b in uncut.kept) for start, end in cut.kept)
        return write_messages(None, (), busy.sources, "")[0].content


@pytest.fixture(scope="session")
def make_drive(tmp_path_factory):
    embedder, scorer = load_embedder(DEFAULT_EMBEDDER, no_progress), cache(load_scorer(Settings().scorer))
    compressor = Compressor(lambda pairs: scorer(tuple(pairs)), lambda texts: [len(text.split()) for text in texts])
    drives = []

    def make(files):
        drives.append(Drive(tmp_path_factory.mktemp("context").resolve(), files, embedder, compressor))
        return drives[-1]

    yield make
    for drive in drives:
        drive.index.close()
