"""Searches one folder of a large index, and an index of that folder alone: the same results, and how much slower.

    python -m benchmarks index_scope DATA/nq-open FOLDER

The indexes are kept in FOLDER. Passages draw their words from that data set, and the questions are its own. The vectors
are synthetic. A tenth of each folder's documents come last, scattered among others, as they would after edits.
"""

import argparse
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.index_scale import PASSAGES_PER_DOCUMENT, TOP_K, texts_of
from benchmarks.saved import save_results
from harness.embedders import TopicEmbedder
from harness.store import Store
from ragserve.documents.extents import Passage
from ragserve.index import database
from ragserve.index.writer import DocumentRow
from ragserve.records import EVERYTHING, Query, Scope

DOCUMENTS = {"before": 400, "small": 20, "large": 200, "after": 380}
QUESTIONS = 100


def build(index: Path, words: np.ndarray, length: int, folders: list[str]) -> None:
    names = [(folder, number) for folder, count in DOCUMENTS.items() for number in range(count)]
    order = sorted(enumerate(names), key=lambda each: (0, each[0]) if each[1][1] % 10 else (1, each[0] * 37 % 101))
    database.create(index)
    with Store(index, "topics", TopicEmbedder).writing() as writer:
        for seed, (folder, number) in order:
            if folder in folders:
                rows = words[np.random.default_rng(seed).integers(len(words), size=(PASSAGES_PER_DOCUMENT, length))]
                describe = partial(DocumentRow, f"/{folder}/{number}.txt", str(seed).encode(), 0)
                writer.put((Passage(" ".join(row), "", None) for row in rows.tolist()), describe)


def ask(knowledge: Store, scope: Scope, question: str) -> tuple[float, list[str]]:
    started = time.perf_counter()
    with knowledge.view(scope) as view:
        [found] = view.find([Query(question, TOP_K)])
    return 1000 * (time.perf_counter() - started), [source.text for source in found.sources]


def compare(whole: Store, alone: Store, folder: str, questions: list[str]) -> dict[str, float]:
    scope = Scope.of(f"/{folder}")
    turns = [(ask(whole, scope, question), ask(alone, EVERYTHING, question)) for question in questions]
    scoped_ms, alone_ms = (float(np.median([turn[side][0] for turn in turns])) for side in (0, 1))
    return {
        "passages": DOCUMENTS[folder] * PASSAGES_PER_DOCUMENT,
        "same_results": sum(scoped[1] == own[1] for scoped, own in turns) / len(turns),
        "scoped_median_ms": scoped_ms,
        "alone_median_ms": alone_ms,
        "ratio": scoped_ms / alone_ms,
        "scoped_first_ms": turns[0][0][0],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    corpus = [text.split() for text in texts_of(arguments.data / "corpus.jsonl")]
    words = np.array([word for text in corpus for word in text], object)
    indexes = {}
    for name, folders in {"whole": list(DOCUMENTS), "small": ["small"], "large": ["large"]}.items():
        index = arguments.folder.resolve() / name
        if not index.exists():
            build(index, words, len(words) // len(corpus), folders)
        indexes[name] = Store(index, "topics", TopicEmbedder)
        indexes[name].index.warm_up()
    questions, results = texts_of(arguments.data / "queries.jsonl")[:QUESTIONS], {}
    with closing(indexes.pop("whole")) as whole:
        for name, alone in indexes.items():
            results[name] = compare(whole, alone, name, questions)
            print(name, results[name])
    save_results("index_scope", results)


if __name__ == "__main__":
    main()
