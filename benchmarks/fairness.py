"""How long ordinary questions wait for their sources, alone and beside a question of 3,000 characters with top_k 100.

    python -m benchmarks fairness INDEX QUESTIONS.jsonl  # it needs a quiet machine

Nothing is generated. It exits with 1 if the slowest of them takes over three times the slowest alone.
"""

import argparse
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.saved import save_results
from harness.servers import MODEL
from ragserve import RagPipeline, Source
from ragserve.evaluation.questions import read_questions

ORDINARY, HEAVY_CHARS, MOST_RATIO = 50, 3000, 3


class FoundError(Exception):
    """Ends a question at its sources."""


def sources_s(rag: RagPipeline, question: str, **settings: Any) -> float:
    def stop(sources: tuple[Source, ...]) -> None:
        raise FoundError

    started = time.perf_counter()
    with suppress(FoundError):
        rag.submit(question, on_sources=stop, **settings).result()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("index", type=Path)
    parser.add_argument("questions", type=Path)
    given, draw, is_over = parser.parse_args(), random.Random(0), threading.Event()
    questions = [question.text for question in read_questions(given.questions)]
    draw.shuffle(questions)

    def ordinary() -> list[float]:
        times = []
        for question in questions[:ORDINARY]:
            time.sleep(draw.uniform(0.03, 0.15))  # So that it arrives at any point of the heavy one.
            times.append(sources_s(rag, question))
        return times

    def heavy() -> list[float]:
        times = []
        while not is_over.is_set():
            times.append(sources_s(rag, " ".join(draw.choices(questions, k=100))[:HEAVY_CHARS], top_k=100))
        return times

    with RagPipeline(index=given.index, model=MODEL, device="cpu") as rag, ThreadPoolExecutor(1) as pool:
        sources_s(rag, questions[-1])
        rows = {"alone": ordinary()}
        running = pool.submit(heavy)
        try:
            rows["beside"] = ordinary()
        finally:
            is_over.set()
        rows["heavy"] = running.result()
    results = {name: {"median_s": median(times), "slowest_s": max(times)} for name, times in rows.items()}
    save_results("fairness", results)
    print(results)
    sys.exit(max(rows["beside"]) > MOST_RATIO * max(rows["alone"]))


if __name__ == "__main__":
    main()
