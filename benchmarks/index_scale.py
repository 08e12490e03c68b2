"""Builds large indexes through the real store, and times searches of them from a cold disk. Linux only.

    python -m benchmarks index_scale DATA/nq-open

Passages draw their words from that data set, and the questions are its own. The vectors are synthetic.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import faiss
import numpy as np

from benchmarks.saved import load_results, save_results
from harness.embedders import TopicEmbedder
from harness.store import Store
from ragserve.documents.extents import Passage
from ragserve.index import database
from ragserve.index.partitions import Partitioning
from ragserve.index.writer import DocumentRow
from ragserve.records import Query
from ragserve.units import MIB

PASSAGES_PER_DOCUMENT = 100
QUESTIONS = 200
FULL_SCANS = 5
TOP_K = 10


def texts_of(path: Path) -> list[str]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line)["text"] for line in lines]


def build(folder: Path, data: Path, passages: int) -> dict:
    corpus = [text.split() for text in texts_of(data / "corpus.jsonl")]
    words = np.array([word for text in corpus for word in text], object)
    length = len(words) // len(corpus)
    random = np.random.default_rng(0)
    database.create(folder)
    started = time.process_time()
    with Store(folder, "topics", TopicEmbedder).writing() as writer:
        for number in range(passages // PASSAGES_PER_DOCUMENT):
            rows = words[random.integers(len(words), size=(PASSAGES_PER_DOCUMENT, length))].tolist()
            describe = partial(DocumentRow, f"/synthetic/{number}.txt", str(number).encode(), 0)
            writer.put((Passage(" ".join(row), "", None) for row in rows), describe)
    return {
        "cpu_s": time.process_time() - started,
        "peak_rss_mib": peak_rss_mib(),
        "words_per_passage": length,
        "disk_mib": sum(path.stat().st_size for path in folder.rglob("*")) / MIB,
    }


def search(folder: Path, data: Path) -> dict:
    questions = texts_of(data / "queries.jsonl")[:QUESTIONS]
    result = {}
    for mode in ("dense", "keyword", "hybrid"):
        result[mode] = timed(folder, [Query(text, TOP_K, mode=mode) for text in questions], drop_each=False)
        result[f"{mode}_always_cold"] = timed(
            folder, [Query(text, TOP_K, mode=mode) for text in questions[: QUESTIONS // 4]], drop_each=True
        )
    scans = [Query(text, TOP_K, mode="dense") for text in questions[:FULL_SCANS]]
    result["full_scan"] = timed(folder, scans, drop_each=True, cache_bytes=0, layout=Partitioning(probes=10**9))
    result["speedup_over_full_scan"] = result["full_scan"]["median_ms"] / result["dense"]["median_ms"]
    return result | {"peak_rss_mib": peak_rss_mib()}


def timed(folder: Path, queries: list[Query], drop_each: bool, **options) -> dict:
    """Asks one question at a time of a newly opened index. Only the partition cache outlives a drop."""
    times = []
    with closing(Store(folder, "topics", TopicEmbedder, **options)) as knowledge:
        knowledge.index.warm_up()
        for query in queries:
            if drop_each or not times:
                drop_page_cache(folder)
            started = time.perf_counter()
            knowledge.search([query])
            times.append(1000 * (time.perf_counter() - started))
        return {
            "questions": len(queries),
            "median_ms": float(np.median(times)),
            "p95_ms": float(np.percentile(times, 95)),
            "partitions": knowledge.index.shape().partitions,
            "partitions_searched": (knowledge.cache.hits + knowledge.cache.misses) / len(queries),
            "partitions_read": knowledge.cache.misses / len(queries),
        }


def recall(folder: Path, data: Path) -> float:
    """Recall@10 of dense search against brute force over every stored vector."""
    questions = texts_of(data / "queries.jsonl")[:QUESTIONS]
    vectors = TopicEmbedder().embed_queries(questions)
    best = faiss.ResultHeap(len(questions), TOP_K, keep_max=True)
    with database.reading(folder) as db:
        stored = db.execute("SELECT passage, vector FROM vectors")
        while rows := stored.fetchmany(20_000):
            chunk = database.unpack([row[1] for row in rows])
            scores, positions = faiss.knn(vectors, chunk, TOP_K, faiss.METRIC_INNER_PRODUCT)
            best.add_result(scores, np.array([row[0] for row in rows])[positions])
        select = "SELECT text FROM passages WHERE id IN ?"
        exact = [set(db.column(select, ids)) for ids in best.I]
    with closing(Store(folder, "topics", TopicEmbedder)) as knowledge:
        found = knowledge.search([Query(text, TOP_K, mode="dense") for text in questions])
    hits = sum(source.text in truth for truth, sources in zip(exact, found, strict=True) for source in sources)
    return hits / (TOP_K * len(questions))


def drop_page_cache(folder: Path) -> None:
    for path in [folder / database.DATABASE_FILE, *folder.rglob("*.faiss")]:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peak_rss_mib() -> float:
    """Not `ru_maxrss`, which a process inherits from its parent."""
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def in_new_process(function, *arguments):
    """So that each step has a peak RSS of its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a data set in BEIR's layout")
    parser.add_argument("--passages", type=int, nargs="+", default=[200_000, 2_000_000])
    parser.add_argument("--keep", type=Path, help="keep the indexes in this folder, to run the steps one by one")
    parser.add_argument(
        "--steps", nargs="+", choices=["build", "recall", "search"], default=["build", "recall", "search"]
    )
    arguments = parser.parse_args()
    results = load_results("index_scale")
    with tempfile.TemporaryDirectory() as scratch:
        for passages in arguments.passages:
            folder = (arguments.keep or Path(scratch)).resolve() / f"index-{passages}"
            result = results.setdefault(str(passages), {})
            if "build" in arguments.steps:
                shutil.rmtree(folder, ignore_errors=True)
                result["build"] = in_new_process(build, folder, arguments.data, passages)
            if "recall" in arguments.steps:
                result["synthetic_recall_at_10"] = in_new_process(recall, folder, arguments.data)
            if "search" in arguments.steps:
                os.sync()  # The kernel drops only pages that are on disk.
                result["search"] = in_new_process(search, folder, arguments.data)
            save_results("index_scale", results)
            print(passages, json.dumps(result, indent=2), flush=True)


if __name__ == "__main__":
    main()
