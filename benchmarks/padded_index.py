"""A data set's passages among synthetic vectors, which make the index large and lie far from every question."""

import json
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from harness.embedders import TopicEmbedder
from harness.store import Store
from ragserve.config import DEFAULT_EMBEDDER
from ragserve.documents import Passage
from ragserve.index import database
from ragserve.index.embedder import load_embedder
from ragserve.index.writer import DocumentRow
from ragserve.records import no_progress

_MARK, _PER_DOCUMENT = "zzpadding", 1000


class _Padding:
    """The default embedder, except that marked texts get synthetic vectors."""

    def __init__(self, name: str) -> None:
        self._real, self._synthetic = load_embedder(name, no_progress), TopicEmbedder()

    def __getattr__(self, name: str) -> object:
        return getattr(self._real, name)

    def embed_passages(self, texts: Sequence[str]) -> np.ndarray:
        return (self._synthetic if texts[0].startswith(_MARK) else self._real).embed_passages(texts)


def build(folder: Path, dataset: Path, padding: int) -> None:
    database.create(folder)
    with (
        closing(Store(folder, DEFAULT_EMBEDDER, _Padding)) as knowledge,
        knowledge.writing() as writer,
        (dataset / "corpus.jsonl").open(encoding="utf-8") as lines,
    ):
        for row in map(json.loads, lines):
            passage = Passage(row["text"], row["title"], None)
            writer.put([passage], partial(DocumentRow, f"/corpus/{row['_id']}.txt", row["_id"].encode(), 0))
        writer.publish()  # No batch of embeddings then holds both kinds.
        for start in range(0, padding, _PER_DOCUMENT):
            passages = (Passage(f"{_MARK} {number}", "", None) for number in range(start, start + _PER_DOCUMENT))
            writer.put(passages, partial(DocumentRow, f"/padding/{start}.txt", str(start).encode(), 0))
