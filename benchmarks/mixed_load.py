"""Holds a server to `ram` under requests from the whole range of every limit, with uploads and clients that leave.

    python -m benchmarks mixed_load                                    # at the smallest budget that is accepted
    python -m benchmarks mixed_load --model MODEL.gguf --above 256MiB  # at one that streams part of a larger model

It needs Linux. It adds its figures to benchmarks/results/mixed_load.json, and exits with 1 if a check fails.
"""

import argparse
import asyncio
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.exchange import (
    FIRM,
    Call,
    PeakWatch,
    advised_budget,
    exchange,
    fetch,
    left_over,
    posting,
    settled_status,
    started_on_least,
)
from benchmarks.mixed_requests import QUESTIONS, rounds
from benchmarks.saved import load_results, save_results
from harness.servers import MODEL, Child, ragserve, started
from ragserve.placement.adaptation import DWELL_S
from ragserve.units import MIB, parse_size

FIRST = 100
CLIENTS = 12
DRIFT = 0.03
_UNCOUNTED = ("/health", "/status", "/metrics")
_EXPECTED = {"200", "400", "404", "413", "422", "429", "left", "first text"}
# The first grammar builds the vocabulary's trie, once, in room that the plan has kept for it. Left to chance, that
# would come before the first reading of memory in one run, and after it in another.
_WITH_SCHEMA = posting("light", "/query", {"question": QUESTIONS[0], "max_tokens": 3, "schema": {"type": "boolean"}})

Ends = defaultdict[str, Counter[str]]


async def send_all(port: int, work: list[list[Call]], ends: Ends) -> None:
    async def client(waiting: Iterator[list[Call]]) -> None:
        for calls in waiting:
            for call, end in zip(calls, await asyncio.gather(*(exchange(port, c) for c in calls)), strict=True):
                ends[call.kind][end] += 1

    shared = iter(work)
    await asyncio.gather(*(client(shared) for _ in range(CLIENTS)))


def at_rest(server: Child) -> dict[str, Any]:
    """The status once the work has drained, and the plan has had time to follow."""
    settled_status(server)
    time.sleep(DWELL_S + 5)
    return settled_status(server) | {"mapped_bytes": psutil.Process(server.process.pid).memory_info().shared}


def counted(metrics: str, name: str, label: str) -> Counter[str]:
    counts = Counter[str]()
    for sample in (sample for family in text_string_to_metric_families(metrics) for sample in family.samples):
        if sample.name == f"ragserve_{name}_total" and sample.labels.get("route") not in _UNCOUNTED:
            counts[sample.labels[label]] += int(sample.value)
    return counts


def run(server: Child, seed: int, requests: int) -> dict[str, Any]:
    window = re.findall(r"holds (\d+) tokens of context", server.log.read_text())
    window_tokens = int(window[0]) if window else 8192
    work, ends = [[_WITH_SCHEMA], *rounds(seed, requests - 1, window_tokens)], Ends(Counter)
    with PeakWatch(server.process.pid) as watch:
        asyncio.run(send_all(server.port, work[:FIRST], ends))
        early = at_rest(server)
        asyncio.run(send_all(server.port, work[FIRST:], ends))
        late, metrics = at_rest(server), fetch(server, "/metrics")
    times = psutil.Process(server.process.pid).cpu_times()
    return {
        "seed": seed,
        "requests": requests,
        "window_tokens": window_tokens,
        "layers": late["plan"]["layers"],
        "ram_bytes": late["plan"]["ram_budget_bytes"],
        "peak_rss_bytes": watch.peak_bytes,
        "rss_after_first_hundred_bytes": early["rss_bytes"],
        "rss_at_end_bytes": late["rss_bytes"],
        # These also move the RSS: the plan follows what requests have been like, and the system drops libraries' pages.
        "plans_at_rest": [status["plan"]["ram_bytes"] for status in (early, late)],
        "mapped_files_at_rest": [status["mapped_bytes"] for status in (early, late)],
        "server_cpu_s": round(sum(times[:4])),
        "clients_saw": ends,
        "server_statuses": counted(metrics, "http_requests", "status"),
        "server_outcomes": counted(metrics, "answers", "outcome"),
        "left_over": sum(left_over(late)),
        "failure": late["failure"],
    }


def judge(run: dict[str, Any], log: str) -> dict[str, bool]:
    saw, statuses = sum(run["clients_saw"].values(), Counter()), run["server_statuses"]
    return {
        "layers are streamed": run["layers"]["disk"] > 0,
        "never over ram": run["peak_rss_bytes"] <= run["ram_bytes"],
        "each ended once": set(saw) <= _EXPECTED and saw.total() == statuses.total() == run["requests"],
        "both sides agree": all(statuses[end] >= count for end, count in saw.items() if end.isdigit()),
        "every light question was answered, or told to try again": set(run["clients_saw"]["light"]) <= {"200", "429"},
        "PDFs were read": run["clients_saw"]["pdf"]["200"] > 0,
        "nothing is left over": not run["left_over"] and not run["failure"],
        "memory is flat": abs(run["rss_at_end_bytes"] / run["rss_after_first_hundred_bytes"] - 1) <= DRIFT,
        "no traceback": "Traceback" not in log,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--above", help="how much more RAM to give than the least that a refusal advises")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        settings = ["--index", Path(name, "index"), "--model", given.model, "--device", "cpu"]
        subprocess.run(ragserve("ingest", FIRM, *settings[:2]), check=True, capture_output=True)
        if given.above:
            ram_bytes = advised_budget(*settings) + parse_size(given.above, 0)
            server = stack.enter_context(started(Path(name), *settings, "--ram", ram_bytes))
        else:
            server = started_on_least(stack, Path(name), *settings)
        results = run(server, given.seed, given.requests)
        log = server.log.read_text()
    results["guard_warnings"] = log.count("that ram allows")
    results["checks"] = judge(results, log)
    print(log, file=sys.stderr)
    row = f"{Path(given.model).name} " + (f"at {given.above} above the advice" if given.above else "at the least")
    save_results("mixed_load", load_results("mixed_load") | {row: results})
    print({name: value // MIB for name, value in results.items() if name.endswith("_bytes")}, "in MiB")
    for check, passed in results["checks"].items():
        print("ok    " if passed else "FAILED", check)
    sys.exit(not all(results["checks"].values()))


if __name__ == "__main__":
    main()
