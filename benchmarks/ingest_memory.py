"""Measures the memory that ingesting one file adds to a process whose embedder is loaded. Linux only.

    python -m benchmarks ingest_memory DATA/nq-open

The large files are embedded without a model, which would take hours. The small one adds the model's activations.
"""

import argparse
import random
import tempfile
from pathlib import Path

import psutil

from benchmarks.index_scale import in_new_process, peak_rss_mib, texts_of
from benchmarks.saved import save_results
from harness.embedders import TopicEmbedder, WordEmbedder
from harness.store import Store
from ragserve.index import database
from ragserve.ingest import Editor
from ragserve.memory.keeper import RamKeeper
from ragserve.memory.shares import shares_for
from ragserve.units import MIB

WORK_BYTES = 64 * MIB
CASES = [(0.2, True), (6, False), (60, False)]  # MiB of text, and whether the default model embeds it.


class SplittingEmbedder(TopicEmbedder):
    tokenizer = WordEmbedder().tokenizer
    passage_tokens = 256


def write_text(path: Path, data: Path, size_mib: float) -> None:
    words = [word for text in texts_of(data / "corpus.jsonl") for word in text.split()]
    draw = random.Random(0)
    with path.open("wb") as file:
        while file.tell() < size_mib * MIB:
            file.write(" ".join(draw.choices(words, k=100)).encode() + b"\n\n")


def ingest(path: Path, with_model: bool) -> dict:
    folder = path.with_name("index")
    database.create(folder)
    knowledge = Store.open(folder) if with_model else Store(folder, "topics", SplittingEmbedder)
    knowledge.index.warm_up()
    before_mib = psutil.Process().memory_info().rss / MIB
    passages = Editor(knowledge.index, RamKeeper(shares_for() | {"ingest": WORK_BYTES})).ingest([path]).passages
    return {"passages": passages, "added_mib": round(peak_rss_mib() - before_mib, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="a data set in BEIR's layout, for its words")
    arguments = parser.parse_args()
    results = []
    for size_mib, with_model in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "large.txt").resolve()
            write_text(path, arguments.data, size_mib)
            case = {"file_mib": size_mib, "with_model": with_model, "work_mib": WORK_BYTES // MIB}
            results.append(case | in_new_process(ingest, path, with_model))
            print(results[-1], flush=True)
    save_results("ingest_memory", results)


if __name__ == "__main__":
    main()
