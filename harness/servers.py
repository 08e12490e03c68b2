"""What the soak and the failover run share: a small corpus, and `ragserve serve` as a child process on loopback."""

import json
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlopen

from ragserve.units import MIB, parse_size

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEPOTS = 100
START_S = 300

# Short prompts and answers: these runs test the server, and every token of the model's only makes them longer.
BRIEF = ("--top-k", "2", "--max-tokens", "6", "--max-context", "512", "--system-prompt", "Answer briefly.")
_GOODS = ("rope", "salt", "timber", "copper", "wool", "glass", "grain")


def facts(numbers: range) -> str:
    """JSON Lines, one short passage for each depot."""
    texts = {n: f"Depot {n} stores {_GOODS[n % len(_GOODS)]}. It opened in {1900 + n % 120}." for n in numbers}
    return "".join(json.dumps({"_id": str(n), "title": "Depots", "text": text}) + "\n" for n, text in texts.items())


def question(number: int) -> str:
    return f"What does depot {number % DEPOTS} store?"


def ragserve(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "ragserve", *map(str, arguments)]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def streaming_budget(*arguments: object) -> int:
    """A little more RAM than the least that a server with these arguments accepts, so that most layers stream."""
    command = ragserve("serve", *arguments, "--port", 0, "--ram", "64MiB")
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=START_S).stderr
    sizes = re.findall(r"[\d.]+ ?[MG]iB", refusal)
    return max(parse_size(size, 0) for size in sizes) + 184 * MIB


@dataclass(frozen=True)
class Child:
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def wait_until_healthy(self) -> None:
        deadline = time.monotonic() + START_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), urlopen(f"{self.url}/health", timeout=5):
                return
            time.sleep(0.1)
        raise RuntimeError(f"the server did not start:\n{self.log.read_text()}")


@contextmanager
def started(folder: Path, *arguments: object) -> Iterator[Child]:
    """A healthy server, which is killed on the way out if it still runs. Its log is in `folder`."""
    port = free_port()
    log = folder / f"server-{port}.log"
    command = ragserve("serve", *arguments, "--port", port)
    with log.open("wb") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            child = Child(process, port, log)
            child.wait_until_healthy()
            yield child
        finally:
            process.kill()
