"""The heaviest requests that are allowed: what they do to memory, and to a light question beside them.

    python -m benchmarks hard_requests DATA/nq-open           # its times need a quiet machine
    python -m benchmarks hard_requests DATA/nq-open --reopen  # opens, asks and closes a pipeline twenty times

It needs Linux. It adds its figures to benchmarks/results/hard_requests.json.
"""

import asyncio
import random
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.exchange import FIRM, Call, PeakWatch, advised_budget, exchange, left_over, posting, settled_status
from benchmarks.mixed_requests import QUESTIONS, SCRIPTS, long_history, text
from benchmarks.saved import load_results, save_results
from benchmarks.served import parser_for
from harness.servers import MODEL, Child, ragserve, started
from ragserve import RagPipeline
from ragserve.memory.heap import rss_bytes
from ragserve.units import MIB

RAM = "1400MiB"
PASSAGES = 500
CYCLES = 20
_LIGHT = 12
_GAP_S = 1.0


def asking(chars: int, seed: int = 0, **fields: Any) -> dict[str, Any]:
    return {"question": text(random.Random(seed), chars, SCRIPTS[0]), "top_k": 100, "max_tokens": 4} | fields


async def timed(server: Child, *calls: Call) -> dict[str, Any]:
    started_at = time.perf_counter()
    ends = await asyncio.gather(*(exchange(server.port, call) for call in calls))
    return {"ended": Counter(ends), "seconds": time.perf_counter() - started_at}


def oversize(server: Child) -> Iterator[tuple[str, dict[str, Any]]]:
    systems = [{"role": "system", "content": text(random.Random(0), 100_000, SCRIPTS[0])}] * 10
    burst = posting("", "/query", {"question": QUESTIONS[0], "history": long_history()}, leaves="waiting", wait_s=2)
    leaving = [posting("", "/query", asking(3000, seed), leaves="waiting", wait_s=1) for seed in range(67)]
    for name, calls in {
        "100,000 characters, top_k 100": [posting("", "/query", asking(100_000))],
        "the same as a search": [posting("", "/search", asking(100_000))],
        "ten system turns of 100,000 characters": [posting("", "/query", asking(40, history=systems))],
        "100 at once, each with 1 MB of history and an emoji": [burst] * 100,
        "67 heavy questions whose clients leave after 1 s": leaving,
    }.items():
        with PeakWatch(server.process.pid) as watch:
            row = asyncio.run(timed(server, *calls))
            row["left_over_a_second_later"] = sum(left_over(settled_status(server, patience_s=1)))
        yield name, row | {"peak_rss_bytes": watch.peak_bytes}


async def first_token_s(server: Child, question: str, number: int) -> float:
    """A system turn of its own keeps each prompt out of the prefix cache."""
    body = {"question": question, "history": [{"role": "system", "content": str(number)}], "stream": True}
    row = await timed(server, posting("", "/query", body, leaves="first text"))
    assert row["ended"] == {"first text": 1}, row
    return float(row["seconds"])


async def beside(server: Child, heavy: Call, alone: dict[str, float], numbers: Iterator[int]) -> dict[str, Any]:
    """Asks the light questions in turn for as long as `heavy` runs, and compares each with its own time alone."""
    running, ratios = asyncio.create_task(timed(server, heavy)), []
    for question in cycle(alone):
        await asyncio.sleep(_GAP_S)
        if running.done():
            break
        ratios.append(await first_token_s(server, question, next(numbers)) / alone[question])
    return running.result() | {
        "light_questions": len(ratios),
        "median_ratio": median(ratios),
        "worst_ratio": max(ratios),
    }


async def fairness(server: Child) -> dict[str, Any]:
    numbers, questions = iter(range(10**6)), QUESTIONS[:_LIGHT]
    times = {
        question: [await first_token_s(server, question, next(numbers)) for _ in range(3)] for question in questions
    }
    alone = {question: median(seconds) for question, seconds in times.items()}
    await timed(server, posting("", "/query", asking(3000), leaves="waiting", wait_s=1))
    rows: dict[str, Any] = {
        "a light question alone": {"seconds": median(alone.values())},
        "after a heavy client has left": {"ratio": await first_token_s(server, questions[0], -1) / alone[questions[0]]},
    }
    turns = [{"role": "user", "content": text(random.Random(turn), 400, SCRIPTS[0])} for turn in range(200)]
    for name, body in {
        "beside 3,000 characters, top_k 100": asking(3000),
        "beside the same with 200 turns, and a prompt that fills the window": asking(3000, 1, history=turns, keep=0.99),
    }.items():
        with PeakWatch(server.process.pid) as watch:
            rows[name] = await beside(server, posting("", "/query", body), alone, numbers)
        rows[name]["peak_rss_bytes"] = watch.peak_bytes
    return rows


def reopen(index: Path) -> dict[str, Any]:
    """At the budget that a refusal advises, which leaves the least room for anything that is kept."""
    ram_bytes, closed_mib = advised_budget("--index", index, "--model", MODEL, "--device", "cpu"), []
    for question in QUESTIONS[:CYCLES]:
        with RagPipeline(index=index, model=MODEL, device="cpu", ram=ram_bytes, max_tokens=4) as rag:
            rag.ask(question)
        closed_mib.append(rss_bytes() // MIB)
    return {"ram_bytes": ram_bytes, "rss_mib_after_each_close": closed_mib}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--reopen", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        index, corpus = Path(name, "index"), Path(name, "corpus.jsonl")
        with (given.dataset / "corpus.jsonl").open("rb") as lines:
            corpus.write_bytes(b"".join(islice(lines, PASSAGES)))
        subprocess.run(ragserve("ingest", FIRM, corpus, "--index", index), check=True, capture_output=True)
        if given.reopen:
            rows = {"open, ask and close": reopen(index)}
        else:
            with started(Path(name), "--index", index, "--model", MODEL, "--device", "cpu", "--ram", RAM) as server:
                rows = asyncio.run(fairness(server)) | dict(oversize(server))
    save_results("hard_requests", load_results("hard_requests") | rows)
    for name, row in rows.items():
        print(name, row)


if __name__ == "__main__":
    main()
