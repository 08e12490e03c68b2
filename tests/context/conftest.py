"""Contexts from the real embedder and scorer, with words for tokens."""

from functools import cache

import pytest

from harness.store import Store
from ragserve.compression import Compressor, load_scorer
from ragserve.config import DEFAULT_EMBEDDER, QuestionSettings, Settings
from ragserve.context import ContextBuilder, ContextRequest
from ragserve.index import database
from ragserve.index.embedder import load_embedder
from ragserve.pipeline.prompt import write_messages
from ragserve.records import EVERYTHING, Message, no_progress


class Drive:
    """The last of the `turns` is the question, and those before it are the user's and the assistant's by turns."""

    def __init__(self, root, files, embedder, compressor):
        self.folder = root / "drive"
        database.create(root / "index")
        self.index = Store(root / "index", embedder, load)
        self.report = self.write(files)
        self._builder = ContextBuilder(self.index, compressor)

    def write(self, files):
        for name, text in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_text(text)
        return self.index.ingest([self.folder])

    def context(self, *turns, room_tokens=6000, **settings):
        request = ContextRequest(turns[-1], history_of(turns), QuestionSettings(**settings), room_tokens, EVERYTHING)
        return self._builder.build(request)

    def prompt(self, *turns, **options):
        return write_messages(None, history_of(turns), self.context(*turns, **options), turns[-1])

    def shown(self, *turns, **options):
        """What the model reads of the documents."""
        return write_messages(None, (), self.context(*turns, **options), "")[0].content


def history_of(turns):
    return [Message(("user", "assistant")[number % 2], text) for number, text in enumerate(turns[:-1])]


@cache
def load(embedder):
    return load_embedder(embedder, no_progress)


@pytest.fixture(scope="session")
def make_drive(tmp_path_factory):
    scorer, drives = cache(load_scorer(Settings().scorer)), []

    def make(files, embedder=DEFAULT_EMBEDDER, rescale=lambda logit: logit):
        compressor = Compressor(
            lambda pairs: list(map(rescale, scorer(tuple(pairs)))), lambda texts: [len(text.split()) for text in texts]
        )
        drives.append(Drive(tmp_path_factory.mktemp("context").resolve(), files, embedder, compressor))
        return drives[-1]

    yield make
    for drive in drives:
        drive.index.close()
