"""Soaks a server whose model is partly streamed, with clients that leave, bad requests, and uploads beside them.

    python -m benchmarks soak

Writes benchmarks/results/soak.json, and exits with 1 if a check fails.
"""

import argparse
import asyncio
import json
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import aiohttp
import psutil
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.saved import save_results
from harness.servers import BRIEF, DEPOTS, MODEL, Child, facts, question, started, streaming_budget
from ragserve.units import MIB

QUERY, CHAT = "/query", "/v1/chat/completions"
# Of every twenty requests, four leave and two are malformed.
MIX = [
    *["query", "query streamed", "chat", "chat streamed"] * 3,
    *["query", "query streamed"],
    *["leave before text", "leave in the text", "leave in the text", "leave unstreamed"],
    *["malformed"] * 2,
]
MALFORMED = [b"", b"{", b"\xff\xfe", b"[" * 5000, b'{"question": 7}', b'{"question": "q", "top_k": 1000}']
PATIENCE_S = 600
FLAT_BYTES = 16 * MIB


async def send(session: aiohttp.ClientSession, number: int, kind: str) -> str:
    """Makes one request, and says how it ended."""
    stream = kind not in ("query", "chat", "leave unstreamed")
    path, body = QUERY, {"question": question(number), "stream": stream}
    if kind.startswith("chat"):
        messages = [{"role": "user", "content": question(number)}]
        path, body = CHAT, {"model": "ragserve", "messages": messages, "stream": stream}
    data = MALFORMED[number % len(MALFORMED)] if kind == "malformed" else json.dumps(body).encode()
    try:
        async with asyncio.timeout(0.5 if kind == "leave unstreamed" else PATIENCE_S):
            async with session.post(path, data=data) as response:
                if response.status != 200:
                    return str(response.status)
                if kind.startswith("leave") and stream:
                    await response.content.readuntil(b"event: text" if kind == "leave in the text" else b"\n\n")
                    response.close()
                    return "left"
                text = await response.text()
    except TimeoutError:
        return "left" if kind == "leave unstreamed" else "hung"
    ending = {"query streamed": "event: answer\n", "chat streamed": "data: [DONE]\n"}.get(kind, '"finish_reason"')
    return "answered" if text.count(ending) == 1 else "broken"


async def client(session: aiohttp.ClientSession, work: Iterator[tuple[int, str]], ends: list[tuple[str, str]]) -> None:
    for number, kind in work:
        ends.append((kind, end := await send(session, number, kind)))
        if end == "429":
            await asyncio.sleep(5)


async def upload(session: aiohttp.ClientSession, done: asyncio.Event) -> Counter[int]:
    """Keeps replacing one document with passages that the index has never seen."""
    statuses: Counter[int] = Counter()
    while not done.is_set():
        first = DEPOTS + 10 * statuses.total()
        async with session.put("/documents/more.jsonl", data=facts(range(first, first + 10))) as response:
            statuses[response.status] += 1
        await asyncio.sleep(2)
    return statuses


async def watch(pid: int, ends: list[tuple[str, str]], done: asyncio.Event) -> list[tuple[int, int]]:
    """Samples of how many requests had ended, and of the server's RSS then."""
    samples, process = [], psutil.Process(pid)
    while not done.is_set():
        await asyncio.sleep(0.05)
        samples.append((len(ends), process.memory_info().rss))
    return samples


async def watch_plans(session: aiohttp.ClientSession, done: asyncio.Event) -> list[dict[str, Any]]:
    """The plan each second, as the web page polls it: it changes with the backlog."""
    plans = []
    while not done.is_set():
        async with session.get("/status") as response:
            plans.append((await response.json())["plan"])
        await asyncio.sleep(1)
    return plans


async def settled_status(session: aiohttp.ClientSession) -> dict[str, Any]:
    """The status once cancelled work has drained, or as it stands after half a minute."""
    for _ in range(300):
        async with session.get("/status") as response:
            status = await response.json()
        if not (status["in_flight"] or status["kv_pages_in_use"] or any(status["backlog"].values())):
            break
        await asyncio.sleep(0.1)
    return status


def tally(metrics: str, name: str, label: str) -> Counter[str]:
    counts: Counter[str] = Counter()
    for family in text_string_to_metric_families(metrics):
        for sample in family.samples:
            if sample.name == name and sample.labels.get("route", QUERY) in (QUERY, CHAT):
                counts[sample.labels[label]] += int(sample.value)
    return counts


def peak_rss(pid: int) -> int:
    """The kernel's own high-water mark, which misses no spike between samples; 0 where there is none."""
    status = Path(f"/proc/{pid}/status")
    return int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 if status.exists() else 0


async def run_load(server: Child, requests: int, clients: int) -> dict[str, Any]:
    kinds = [MIX[number % len(MIX)] for number in range(requests)]
    random.Random(0).shuffle(kinds)
    work, done, began = enumerate(kinds), asyncio.Event(), time.monotonic()
    ends: list[tuple[str, str]] = []
    async with aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout()) as session:
        uploads = asyncio.create_task(upload(session, done))
        samples = asyncio.create_task(watch(server.process.pid, ends, done))
        plans = asyncio.create_task(watch_plans(session, done))
        await asyncio.gather(*(client(session, work, ends) for _ in range(clients)))
        done.set()
        await asyncio.gather(uploads, samples, plans)
        status = await settled_status(session)
        async with session.get("/metrics") as response:
            metrics = await response.text()
    fifths = [[rss for ended, rss in samples.result() if min(4, 5 * ended // requests) == n] for n in range(5)]
    return {
        "requests": requests,
        "clients": clients,
        "duration_s": round(time.monotonic() - began),
        "clients_saw": Counter(end for _, end in ends),
        "malformed_ended": Counter(end for kind, end in ends if kind == "malformed"),
        "server_statuses": tally(metrics, "ragserve_http_requests_total", "status"),
        "server_outcomes": tally(metrics, "ragserve_answers_total", "outcome"),
        "uploads": uploads.result(),
        "seconds_by_layers_on_disk": Counter(plan["layers"]["disk"] for plan in plans.result()),
        "median_rss_bytes_by_fifth": [statistics.median_low(fifth) for fifth in fifths if fifth],
        "peak_rss_bytes": max(peak_rss(server.process.pid), *(rss for _, rss in samples.result())),
        "status": status,
    }


def judge(run: dict[str, Any], log: str) -> dict[str, bool]:
    saw, statuses, outcomes, status = run["clients_saw"], run["server_statuses"], run["server_outcomes"], run["status"]
    admitted = saw["answered"] + saw["left"]  # A client may leave just as its answer ends, so only the sum must agree.
    rss, layers = run["median_rss_bytes_by_fifth"], sum(status["plan"]["layers"].values())
    return {
        "partly streamed": all(0 < on_disk < layers for on_disk in run["seconds_by_layers_on_disk"]),
        "answered, refused or cancelled": set(saw) <= {"answered", "left", "400", "429"},
        "only the malformed got 400": run["malformed_ended"]["400"] == saw["400"] > 0,
        "each ended once": statuses.total() == run["requests"] and outcomes.total() == admitted,
        "both sides agree": outcomes["answered"] >= saw["answered"] > 0
        and statuses["200"] + statuses["499"] == admitted,
        "leaving cancelled work": outcomes["cancelled"] > 0,
        "no 5xx": set(statuses) <= {"200", "400", "429", "499"} and not outcomes["failed"] and not status["failure"],
        "uploads ran": set(run["uploads"]) - {429} == {200},
        "no leaked page or place": not (status["kv_pages_in_use"] or status["in_flight"]),
        "RSS under the budget": run["peak_rss_bytes"] <= status["plan"]["ram_budget_bytes"],
        "RSS flat": rss[-1] - rss[1] <= FLAT_BYTES,  # The first fifth is the warm-up.
        "no traceback": "Traceback" not in log,
    }


def streaming_server(
    folder: Path, clients: int, model: str | Path = MODEL, ram: str | None = None
) -> AbstractContextManager[Child]:
    (folder / "depots.jsonl").write_text(facts(range(DEPOTS)))
    settings = ["--index", folder / "index", "--model", model, "--device", "cpu", *BRIEF]
    places = clients + 1  # One for the uploads. A place that leaked would soon show as 429s.
    load = ("--docs", folder / "depots.jsonl", "--max-requests", places, "--ram", ram or streaming_budget(*settings))
    return started(folder, *settings, *load)


def soak(server: Child, requests: int, clients: int) -> dict[str, Any]:
    """`server` must not have been asked anything yet, because its counters are compared with the clients'."""
    run = asyncio.run(run_load(server, requests, clients))
    return run | {"checks": judge(run, server.log.read_text())}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--ram", help="by default, a little more than the least that the server accepts")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, streaming_server(Path(name), given.clients, ram=given.ram) as server:
        run = soak(server, given.requests, given.clients)
        server.process.terminate()
        run["checks"]["clean exit"] = server.process.wait(PATIENCE_S) == 0
        print(server.log.read_text(), file=sys.stderr)
    save_results("soak", run)
    for check, passed in run["checks"].items():
        print("ok    " if passed else "FAILED", check)
    sys.exit(not all(run["checks"].values()))


if __name__ == "__main__":
    main()
