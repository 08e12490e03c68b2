"""What `serve --watch` costs at rest, how soon it finds an edit, and how long a small upload waits beside a large one.

    python -m benchmarks watching FOLDER [--files 10000] [--prepare]

FOLDER keeps the generated files and their index between runs. The embedder is the default one.
"""

import argparse
import json
import random
import time
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import psutil

from benchmarks.saved import save_results
from harness.servers import BRIEF, MODEL, started
from ragserve import RagPipeline

_FILES_A_FOLDER = 20
_IDLE_S = 20
_EDITS = 10
_SMALL_UPLOADS = 5
_LARGE_PASSAGES = 3000
_PATIENCE_S = 120


def note(docs: Path, number: int) -> Path:
    folder = number // _FILES_A_FOLDER
    return docs / f"team-{folder % 10}" / f"project-{folder}" / f"note-{number}.txt"


def prepare(folder: Path, files: int) -> float:
    """Returns how long an ingest takes that finds nothing to do."""
    for number in range(files):
        if not (path := note(folder / "docs", number)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"Locker {number} holds rope.")
    with RagPipeline(index=folder / "index") as rag:
        rag.ingest(folder / "docs")
        started_s = time.perf_counter()
        rag.ingest()
        return time.perf_counter() - started_s


def send(port: int, method: str, path: str, body: str | None = None) -> HTTPConnection:
    connection = HTTPConnection("127.0.0.1", port, timeout=_PATIENCE_S)
    connection.request(method, path, body)
    return connection


def call(port: int, method: str, path: str, body: str | None = None) -> str:
    response = send(port, method, path, body).getresponse()
    if response.status != 200:
        raise RuntimeError(f"{method} {path} gave {response.status}: {response.read()!r}")
    return response.read().decode()


def idle_share(pid: int) -> float:
    """Of one core, for the whole server."""
    process = psutil.Process(pid)
    before, started_s = process.cpu_times(), time.perf_counter()
    time.sleep(_IDLE_S)
    after = process.cpu_times()
    return (after.user + after.system - before.user - before.system) / (time.perf_counter() - started_s)


def edit_delay_s(port: int, path: Path, draw: random.Random) -> float:
    """From the write, which comes at a random point between two looks, until hybrid search gives the new text."""
    time.sleep(draw.uniform(0.5, 3.5))
    word = f"code{time.time_ns()}"
    path.write_text(f"The locker's password is {word}.")
    started_s = time.perf_counter()
    while word not in call(port, "POST", "/search", json.dumps({"question": word})):
        if time.perf_counter() - started_s > _PATIENCE_S:
            raise RuntimeError(f"the edit of {path} was never found")
        time.sleep(0.1)
    return time.perf_counter() - started_s


def upload_times_s(port: int) -> list[float]:
    times = []
    for _ in range(_SMALL_UPLOADS):
        time.sleep(0.5)
        started_s = time.perf_counter()
        call(port, "PUT", "/documents/small.txt", f"Small upload {time.time_ns()}.")
        times.append(time.perf_counter() - started_s)
    call(port, "DELETE", "/documents/small.txt")
    return times


def beside_a_large_upload(port: int, draw: random.Random) -> list[float]:
    words = ("rope", "salt", "timber", "copper", "wool", "glass", "grain", "stores", "depot", "opens")
    large = "\n\n".join(" ".join(draw.choices(words, k=200)) for _ in range(_LARGE_PASSAGES))
    connection = send(port, "PUT", "/documents/large.txt", large)
    times = upload_times_s(port)
    if "large.txt" in call(port, "GET", "/documents"):
        raise RuntimeError("the large upload ended before the small ones; raise _LARGE_PASSAGES")
    connection.close()
    return times


def spread(times: list[float]) -> dict:
    return {"median_s": median(times), "slowest_s": max(times), "all_s": times}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--prepare", action="store_true", help="Only make the files and their index")
    arguments, draw = parser.parse_args(), random.Random(0)
    folder, docs = arguments.folder.resolve(), arguments.folder.resolve() / "docs"
    results: dict = {"files": arguments.files, "unchanged_ingest_s": prepare(folder, arguments.files)}
    if not arguments.prepare:
        with started(folder, "--index", folder / "index", "--docs", docs, "--watch", "--model", MODEL, *BRIEF) as child:
            results["idle_core_share"] = idle_share(child.process.pid)
            edited = [note(docs, number) for number in draw.sample(range(arguments.files), _EDITS)]
            results["edit"] = spread([edit_delay_s(child.port, path, draw) for path in edited])
            results["small_upload_alone"] = spread(upload_times_s(child.port))
            results["small_upload_beside_large"] = spread(beside_a_large_upload(child.port, draw))
        save_results("watching", results)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
