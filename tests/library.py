"""A folder of documents beside its index, for the tests of storing and searching."""

import random

from harness.embedders import WordEmbedder
from harness.store import DEFAULT_BYTES, Store
from ragserve.index import database
from ragserve.index.folder import DEFAULT_LAYOUT
from ragserve.ingest import SyncOptions
from ragserve.records import Query


class RecordingEmbedder(WordEmbedder):
    """Notes the passages that it embeds, and calls `before_batch` first, where a test may interrupt or look on."""

    def __init__(self, library, name):
        super().__init__(name)
        self._library = library

    def embed_passages(self, texts):
        if "\n" in texts[0]:  # Passages have titles; the texts that identify an embedder have none.
            self._library.before_batch()
            self._library.embedded += texts
        return super().embed_passages(texts)


class Library:
    """Its embedder needs no model."""

    def __init__(self, root):
        self.docs = root / "docs"
        self.docs.mkdir()
        self.folder = root / "index"
        self.embedded = []
        self.before_batch = lambda: None
        self.opened = []
        self.index = self.open()

    def open(self, folder=None, embedder="words", layout=DEFAULT_LAYOUT, cache_bytes=DEFAULT_BYTES):
        folder = folder or self.folder
        database.create(folder)
        self.opened.append(Store(folder, embedder, lambda name: RecordingEmbedder(self, name), cache_bytes, layout))
        return self.opened[-1]

    def write(self, name, *paragraphs):
        path = self.docs / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n\n".join(paragraphs), encoding="utf-8")
        return path

    def paragraphs(self, count, topic=0, seed=0):
        """Each fills one passage with made-up words of the topic."""
        vocabulary = random.Random(topic)
        words = ["".join(vocabulary.choices("bcdfgklmnprtvz", k=6)) for _ in range(40)]
        draw = random.Random(f"{topic} {seed}")
        return [" ".join(draw.choices(words, k=30)) for _ in range(count)]

    def ingest(self, *paths, **options):
        self.embedded = []
        return self.index.ingest(paths or [self.docs], SyncOptions(**options))

    def refresh(self, **options):
        """An ingest with no paths."""
        self.embedded = []
        return self.index.ingest([], SyncOptions(**options))

    def fill(self, folder, count):
        return [self.write(f"{folder}/{number}.txt", f"Note {number} of {folder}.") for number in range(count)]

    def search(self, text, **options):
        return self.index.search([Query(text, **options)])[0]

    def texts(self, text, **options):
        return [source.text for source in self.search(text, **options)]

    def names(self):
        return [document.source.removeprefix(f"{self.docs}/") for document in self.index.documents()]
