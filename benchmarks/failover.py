"""Runs two replicas behind the shipped nginx configuration, and stops one of them under load.

    python -m benchmarks failover [--llama-cpp TREE]

One round kills a replica and one terminates it. With llama.cpp's built tree its server generates, and a last round
kills that, to see that failed questions take no replica out.
Needs nginx and openssl; writes benchmarks/results/failover.json.
"""

import argparse
import asyncio
import json
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.llama_cpp import llama_server
from benchmarks.saved import save_results
from harness.proxy import FAILURES, KEY, NAME, after_failed_questions, connect, nginx
from harness.servers import BRIEF, DEPOTS, MODEL, Child, facts, question, ragserve, started

REQUESTS, CLIENTS = 90, 8


async def run_load(folder: Path, port: int, victim: Child, stop: signal.Signals) -> Counter[str]:
    ends: Counter[str] = Counter()
    work = iter(range(REQUESTS))

    async def client(session: aiohttp.ClientSession) -> None:
        for number in work:
            if number == REQUESTS // 3:
                victim.process.send_signal(stop)
            body = {"question": question(number), "stream": number % 2 == 1}
            try:
                async with session.post("/query", json=body) as response:
                    end = "answered" if '"finish_reason"' in await response.text() else f"failed {response.status}"
            except aiohttp.ClientPayloadError:
                end = "cut"
            ends[f"{'streamed' if body['stream'] else 'whole'} {end}"] += 1

    async with connect(folder, port) as session:
        await asyncio.gather(*(client(session) for _ in range(CLIENTS)))
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", type=Path, metavar="TREE", help="by default each replica runs the model itself")
    tree = parser.parse_args().llama_cpp
    rounds: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        engine = stack.enter_context(llama_server(tree, MODEL, "Q8_0"))[0] if tree else None
        folder = Path(name)
        (folder / "depots.jsonl").write_text(facts(range(DEPOTS)))
        subprocess.run(ragserve("ingest", folder / "depots.jsonl", "--index", folder / "index"), check=True)
        settings = ["--index", folder / "index", "--model", MODEL, *BRIEF, "--read-only", "--api-key", KEY]
        settings += ["--allowed-hosts", NAME, *(["--generator-url", engine.url] if engine else [])]
        with started(folder, *settings) as survivor:
            for stop in (signal.SIGKILL, signal.SIGTERM):
                with started(folder, *settings) as victim, nginx(folder, [victim.port, survivor.port]) as port:
                    ends = asyncio.run(run_load(folder, port, victim, stop))
                    exit_status = victim.process.wait(60)
                tried = Counter((folder / "tried.log").read_text().splitlines())
                rounds[stop.name] = {"clients_saw": ends, "upstream_statuses": tried, "exit_status": exit_status}
            if engine:
                with started(folder, *settings) as other, nginx(folder, [other.port, survivor.port]) as port:
                    engine.process.kill()
                    rounds["generator killed"] = asyncio.run(after_failed_questions(folder, port))
    run = {"requests": REQUESTS, "clients": CLIENTS, "generator": "llama.cpp" if tree else "own", "rounds": rounds}
    save_results("failover", run)
    print(json.dumps(run, indent=1))
    # Only a stream that had begun on a killed replica is beyond nginx's help.
    lost = {*rounds["SIGKILL"]["clients_saw"]} - {"streamed cut"} | {*rounds["SIGTERM"]["clients_saw"]}
    stayed_in = not tree or rounds["generator killed"] == {"/query": {503: FAILURES}, "/search": {200: FAILURES}}
    sys.exit(lost != {"streamed answered", "whole answered"} or not stayed_in)


if __name__ == "__main__":
    main()
