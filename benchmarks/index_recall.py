"""Measures what partitioning costs on real passages and questions.

    python -m benchmarks index_recall DATA

All the corpora go in one index with partitioning forced, and dense search is compared with brute force.
The vectors come from the indexes that `ragserve eval` keeps, so each corpus is embedded once.
"""

import argparse
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.saved import save_results
from harness.store import Store
from ragserve.config import DEFAULT_EMBEDDER
from ragserve.documents.extents import Passage
from ragserve.evaluation.quality import open_dataset
from ragserve.evaluation.questions import read_beir
from ragserve.index import database
from ragserve.index.embedder import load_embedder
from ragserve.index.folder import DEFAULT_LAYOUT
from ragserve.index.partitions import Partitioning
from ragserve.index.writer import DocumentRow
from ragserve.records import Query, no_progress

DATASETS = ("scifact", "nq-open", "hotpotqa-100", "xquad-de", "xquad-zh")
TARGET_SIZES = (128, 64, 32, 16)
TOP_K = 10


@dataclass(frozen=True)
class Corpus:
    passages: dict[str, list[Passage]]  # By document id.
    questions: list[tuple[str, set[str]]]  # Each with the ids of its relevant documents.


class RememberingEmbedder:
    """The default embedder, which embeds no text twice."""

    def __init__(self) -> None:
        self._model = load_embedder(DEFAULT_EMBEDDER, no_progress)
        self.known: dict[str, np.ndarray] = {}

    def embed_queries(self, texts: Sequence[str]) -> np.ndarray:
        new = [text for text in texts if text not in self.known]
        self.known.update(zip(new, self._model.embed_queries(new), strict=True))
        return np.array([self.known[text] for text in texts])

    embed_passages = embed_queries  # This model has no prefixes.


def index_of(dataset: Path) -> Path:
    from ragserve import RagPipeline

    with open_dataset(dataset, partial(RagPipeline, embedder=DEFAULT_EMBEDDER)) as rag:
        return rag.settings.index


def read_corpus(dataset: Path, embedder: RememberingEmbedder) -> Corpus:
    beir, passages = read_beir(dataset), {}
    query = """SELECT page, title, text, vector FROM occurrences
               JOIN passages ON passages.id = occurrences.passage JOIN vectors ON vectors.passage = passages.id"""
    with database.reading(index_of(dataset)) as db:
        for page, title, text, vector in db.execute(query):
            passages.setdefault(beir.document_ids[page - 1], []).append(Passage(text, title, page))
            embedder.known[f"{title}\n{text}" if title else text] = database.unpack([vector])[0]
    return Corpus(passages, [(question.text, set(beir.grades[question.id])) for question in beir.questions])


@contextmanager
def indexed(
    ingests: list[list[list[Passage]]], embedder: RememberingEmbedder, layout: Partitioning = DEFAULT_LAYOUT
) -> Iterator[tuple[Store, Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        database.create(folder)
        with closing(Store(folder, DEFAULT_EMBEDDER, lambda _: embedder, layout=layout)) as knowledge:
            for run, documents in enumerate(ingests):
                with knowledge.writing() as writer:
                    for number, passages in enumerate(documents):
                        writer.put(passages, partial(DocumentRow, f"/{run}/{number}", f"{run} {number}".encode(), 0))
            yield knowledge, folder


def partition_recall(
    corpora: dict[str, Corpus], embedder: RememberingEmbedder, target_size: int, late: str = ""
) -> dict:
    """The corpus named `late` comes in an ingest of its own, after the others."""
    ingests: list[list[list[Passage]]] = [[], []]
    for name, corpus in corpora.items():
        ingests[name == late] += corpus.passages.values()
    with indexed(ingests, embedder, Partitioning(target_size)) as (knowledge, folder):
        with database.reading(folder) as db:
            vectors = database.unpack([row[0] for row in db.execute("SELECT vector FROM vectors")])
        recalls = {}
        for name, corpus in corpora.items():
            texts = [text for text, _ in corpus.questions]
            found = knowledge.search([Query(text, TOP_K, mode="dense") for text in texts])
            # A result counts if it is as near as the tenth nearest, since passages can tie.
            tenth = np.partition(embedder.embed_queries(texts) @ vectors.T, -TOP_K)[:, -TOP_K] - 1e-6
            recalls[name] = [sum(s.score >= low for s in each) / TOP_K for each, low in zip(found, tenth, strict=True)]
        shape = knowledge.index.shape()
    recalls["all"] = [recall for each in recalls.values() for recall in each]
    return {
        "passages": len(vectors),
        "added_later": late or None,
        "questions": len(recalls["all"]),
        "partitions": shape.partitions,
        "probes": shape.probes,
        "recall_at_10": {name: round(float(np.mean(each)), 4) for name, each in recalls.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help=f"the folder that holds {', '.join(DATASETS)} in BEIR's layout")
    arguments = parser.parse_args()
    embedder = RememberingEmbedder()
    corpora = {name: read_corpus(arguments.data / name, embedder) for name in DATASETS}
    results = {"partitions": [partition_recall(corpora, embedder, size) for size in TARGET_SIZES]}
    results["partitions"].append(partition_recall(corpora, embedder, TARGET_SIZES[1], late="hotpotqa-100"))
    save_results("index_recall", results)
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
