"""What the memory benchmarks share: a client that can leave at any moment, and the RSS of a server's process tree."""

import asyncio
import json
import re
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self
from urllib.request import urlopen

from benchmarks.served import peak_rss_bytes
from harness.servers import START_S, Child, ragserve, started
from ragserve.units import MIB

PATIENCE_S = 1800
FIRM = Path(__file__).parent / "firm" / "drive"
_TYPES = "Content-Type: application/json\r\nAccept: application/json, text/event-stream\r\n"
_ENDINGS = re.compile(rb"\n(?:event: answer\n|event: error\n|data: \[DONE\]\n)")
_FIRST_TEXT = re.compile(rb'event: text\n|"delta": \{"content"')


@dataclass(frozen=True)
class Call:
    """`padding_bytes` of zeros follow the body. The client leaves at `leaves`, after `wait_s` if it is "waiting"."""

    kind: str
    method: str
    path: str
    body: bytes = b""
    padding_bytes: int = 0
    leaves: Literal["sending", "waiting", "first text", "unread", "never"] = "never"
    wait_s: float = 0.0


def posting(kind: str, path: str, body: object, **options: Any) -> Call:
    return Call(kind, "POST", path, json.dumps(body, ensure_ascii=False).encode(), **options)


async def exchange(port: int, call: Call) -> str:
    """How it ended: a status, "left", "first text", "hung", or "broken" for a response without exactly one end."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    length = len(call.body) + call.padding_bytes
    head = f"{call.method} {call.path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: {length}\r\n"
    sending = None
    try:
        # Waiting to be told to go on makes sure that the server has seen, and so counts, every request.
        writer.write(f"{head}{_TYPES}Expect: 100-continue\r\n\r\n".encode())
        await reader.readuntil(b"\r\n\r\n")
        if call.leaves == "sending":
            writer.write(call.body[: len(call.body) // 2])
            await asyncio.sleep(call.wait_s)
            return "left"
        sending = asyncio.create_task(_send(writer, call))
        if call.leaves == "unread":
            await asyncio.sleep(call.wait_s)
            return "left"
        async with asyncio.timeout(call.wait_s if call.leaves == "waiting" else PATIENCE_S):
            return await _read(reader, call)
    except TimeoutError:
        return "left" if call.leaves == "waiting" else "hung"
    except (ConnectionError, asyncio.IncompleteReadError):
        return "broken"
    finally:
        if sending is not None:
            sending.cancel()
        writer.transport.abort()


async def _send(writer: asyncio.StreamWriter, call: Call) -> None:
    with suppress(ConnectionError):  # A refusal need not wait for the body.
        writer.write(call.body)
        for start in range(0, call.padding_bytes, MIB):
            writer.write(bytes(min(MIB, call.padding_bytes - start)))
            await writer.drain()


async def _read(reader: asyncio.StreamReader, call: Call) -> str:
    head = await reader.readuntil(b"\r\n\r\n")
    if length := re.search(rb"(?i)Content-Length: (\d+)", head):
        await reader.readexactly(int(length[1]))
        status = head.split()[1].decode()
        if status == "200":  # The server closes first, or it may count a long response's reader as having left.
            await reader.read()
        return status
    events = b""
    while piece := await reader.read(MIB):
        events += piece
        if call.leaves == "first text" and _FIRST_TEXT.search(events):
            return "first text"
    return "200" if len(_ENDINGS.findall(events)) == 1 and b"\nevent: error\n" not in events else "broken"


def fetch(server: Child, path: str) -> str:
    with urlopen(server.url + path, timeout=PATIENCE_S) as response:
        return str(response.read().decode())


def settled_status(server: Child, patience_s: float = 120) -> dict[str, Any]:
    """The status once nothing is held any more, or as it stands when patience ends."""
    for _ in range(int(patience_s * 10)):
        status = json.loads(fetch(server, "/status"))
        if not any(left_over(status)):
            break
        time.sleep(0.1)
    return dict(status)


def left_over(status: dict[str, Any]) -> list[int]:
    return [
        status["in_flight"],
        status["kv_pages_in_use"],
        *status["backlog"].values(),
        *status["leased_bytes"].values(),
    ]


def advised_budget(*arguments: object) -> int:
    """The budget that a server with these arguments names when it refuses a smaller one. It has a margin."""
    command = ragserve("serve", *arguments, "--port", 0, "--ram", "64MiB")
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=START_S).stderr
    return int(re.findall(r"would do is (\d+)MiB", " ".join(refusal.split()))[0]) * MIB


def started_on_least(stack: ExitStack, folder: Path, *arguments: object) -> Child:
    """A server on the smallest budget that it accepts, to within 8 MiB."""
    advised_bytes = advised_budget(*arguments)
    for ram_bytes in range(advised_bytes - 40 * MIB, advised_bytes, 8 * MIB):
        with suppress(RuntimeError):
            return stack.enter_context(started(folder, *arguments, "--ram", ram_bytes))
    return stack.enter_context(started(folder, *arguments, "--ram", advised_bytes))


def tree_rss_bytes(pid: int) -> int:
    """Of a process and all below it, on Linux. Pages that they share count once for each."""
    folder = Path(f"/proc/{pid}")
    try:
        total, command = int((folder / "statm").read_text().split()[1]) * 4096, (folder / "cmdline").read_bytes()
    except OSError:
        return 0
    for task in folder.glob("task/*/children"):
        with suppress(OSError):
            for child in task.read_text().split():
                # Until it has started its own program, a child borrows its parent's memory, and reports all of it.
                if Path(f"/proc/{child}/cmdline").read_bytes() != command:
                    total += tree_rss_bytes(int(child))
    return total


class PeakWatch:
    """Samples the tree 50 times a second. The kernel's high-water mark catches the server's own peaks in between."""

    def __init__(self, pid: int) -> None:
        self._pid, self._sampled_bytes, self._done = pid, 0, threading.Event()
        self._thread = threading.Thread(target=self._watch)

    @property
    def peak_bytes(self) -> int:
        return max(self._sampled_bytes, peak_rss_bytes(self._pid))

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._done.wait(0.02):
            with suppress(OSError):  # A child has just ended.
                self._sampled_bytes = max(self._sampled_bytes, tree_rss_bytes(self._pid))
