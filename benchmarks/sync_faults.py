"""Kills a server at seeded points in uploads, replacements, removals and watched changes, and checks what is left.

    python -m benchmarks sync_faults [--kills 100]

The server, its routes and the index are the real ones. The embedder needs no model, and no generator is loaded.
"""

import argparse
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from urllib.request import Request, urlopen

from benchmarks.index_faults import commit_often, contents
from benchmarks.saved import save_results
from harness.embedders import WordEmbedder
from ragserve import RagPipeline
from ragserve.index import database
from ragserve.index import folder as index_folder
from ragserve.ingest import editor, uploads, watching
from ragserve.server.lifecycle import Server, listen

OPERATIONS = ("upload", "replace", "remove", "watch")
_ALL_CODE = tuple(str(Path(module.__file__).parent) for module in (editor, database))
_FILE_CODE = (editor.__file__, uploads.__file__)  # Where the disk and the index can part ways, which is few lines.
_PATIENCE_S = 120

Files = dict[str, str]
"""Text by path from the run's folder."""


def text(name: str, version: str) -> str:
    """Twelve passages, every other of which is the same in each version."""
    draws = (random.Random(f"{Path(name).name} {number} {version * (number % 2)}") for number in range(12))
    return "\n\n".join(" ".join("".join(draw.choices("abcdefg", k=4)) for _ in range(30)) for draw in draws)


BEFORE = {name: text(name, "old") for name in (*(f"docs/{n}.txt" for n in range(6)), "index/uploads/hr/old.txt")}
CHANGES: dict[str, dict[str, str | None]] = {
    "upload": {"index/uploads/it/2024/new.txt": text("new.txt", "new")},
    "replace": {"index/uploads/hr/old.txt": text("old.txt", "new")},
    "remove": {"index/uploads/hr/old.txt": None},
    "watch": {
        "docs/0.txt": text("0.txt", "new"),
        "docs/1.txt": None,
        "docs/moved/2.txt": BEFORE["docs/2.txt"],
        "docs/2.txt": None,
        "docs/6.txt": text("6.txt", "new"),
    },
}


def after(operation: str) -> Files:
    return {name: content for name, content in (BEFORE | CHANGES[operation]).items() if content is not None}


@contextmanager
def pipeline(root: Path) -> Iterator[RagPipeline]:
    plain, index_folder.load_embedder = index_folder.load_embedder, lambda name, progress: WordEmbedder()
    try:
        with RagPipeline(index=root / "index", port=0) as rag:
            yield rag
    finally:
        index_folder.load_embedder = plain


def write(root: Path, changes: dict[str, str | None]) -> None:
    for name, content in changes.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).unlink() if content is None else (root / name).write_text(content)


def indexed(root: Path) -> Files:
    return {
        (root / "index" / source).relative_to(root).as_posix(): "\n\n".join(text for _, text in passages)
        for source, passages in contents(root / "index").items()
    }


def on_disk(root: Path) -> Files:
    """All but the index's own files. An empty folder among the uploads counts as a file."""
    with database.reading(root / "index") as db:
        own = {f"index/partitions/{row[0]}.faiss" for row in db.execute("SELECT version FROM partitions")}
    own |= {f"index/{name}" for name in ("index.sqlite", "index.sqlite-wal", "index.sqlite-shm", "writer.lock")}
    paths = {path.relative_to(root).as_posix(): path for path in root.rglob("*")}
    files = {name: path.read_text(errors="replace") for name, path in paths.items() if path.is_file()}
    hollow = [name for name, path in paths.items() if name.count("/") > 1 and path.is_dir() and not any(path.iterdir())]
    return dict.fromkeys(hollow, "") | {name: content for name, content in files.items() if name not in own}


def serve_and_die(root: Path, operation: str, code: tuple[str, ...], fatal_line: int, lines) -> None:
    """Counts in `lines` the lines of `code` that the change runs, and is killed before that of this number."""
    armed, numbers = threading.Event(), count()

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(code):
            return None
        if event == "line" and armed.is_set():
            lines.value = next(numbers)
            if lines.value == fatal_line:
                os.kill(os.getpid(), signal.SIGKILL)
        return trace

    commit_often()
    threading.settrace(trace)
    watching.LEAST_PAUSE_S = 0.2
    with pipeline(root) as rag, Server(rag, listen(rag.settings)) as server:
        if operation == "watch":
            rag.watch(root / "docs")
            write(root, CHANGES[operation])
        server.open()
        armed.set()
        if operation != "watch":
            [(name, content)] = CHANGES[operation].items()
            url = f"{server.url}/documents/{name.removeprefix('index/uploads/')}"
            urlopen(Request(url, content and content.encode(), method="PUT" if content else "DELETE")).close()
        deadline = time.monotonic() + _PATIENCE_S
        while indexed(root) != after(operation) and time.monotonic() < deadline:
            time.sleep(0.02)


def check(root: Path, operation: str) -> dict:
    """Opening the index must settle the uploads, and watching again must settle the rest."""
    new, found, strays = after(operation), indexed(root), set(on_disk(root)) - {*BEFORE, *after(operation)}
    faults = [
        f"{name} is neither old nor new"
        for name in {*found, *BEFORE, *new}
        if found.get(name) not in (BEFORE.get(name), new.get(name))
    ]
    with pipeline(root) as rag:
        faults += rag.info().problems
        expected = new if operation == "watch" else found
        faults += [f"{name} does not agree with the index" for name, _ in on_disk(root).items() ^ expected.items()]
        rag.watch(root / "docs")
        faults += ["a restart does not catch up"] * (not on_disk(root) == indexed(root) == expected)
        faults += rag.info().problems
    state = "old" if found == BEFORE else "new" if found == new else "between"
    return {"state": state, "left_behind": bool(strays), "faults": faults}


def kill_trials(folder: Path, kills: int) -> list[dict]:
    """Half of the kills in a request fall among the lines that handle its file, and the rest anywhere in the store."""
    root, start = folder / "run", folder / "start"
    write(root, BEFORE)
    with pipeline(root) as rag:
        rag.ingest(root / "docs", root / "index/uploads/hr/old.txt")
    root.rename(start)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["ragserve.pipeline", "ragserve.server.lifecycle", "benchmarks.index_faults"])
    lines = context.Value("q", 0, lock=False)

    def run(operation: str, code: tuple[str, ...], fatal_line: int) -> int | None:
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(start, root)
        process = context.Process(target=serve_and_die, args=(root, operation, code, fatal_line, lines))
        process.start()
        process.join()
        return process.exitcode

    draw, trials = random.Random(0), []
    kinds = [(each, _ALL_CODE if each == "watch" else code) for code in (_FILE_CODE, _ALL_CODE) for each in OPERATIONS]
    for (operation, code), points in Counter(kinds[kill % len(kinds)] for kill in range(kills)).items():
        run(operation, code, -1)
        length = lines.value
        for point in range(points):
            line = int(length * (point + draw.random()) / points)
            while (status := run(operation, code, line)) == 0:  # Threads make a run's length vary a little.
                line = int(0.95 * line)
            trial = {"operation": operation, "line": line} | check(root, operation)
            trial["faults"] += [f"it ended with status {status}, not killed"] * (status != -signal.SIGKILL)
            trials.append(trial)
    return trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    with tempfile.TemporaryDirectory() as folder:
        trials = kill_trials(Path(folder).resolve(), parser.parse_args().kills)
    faulty = [trial for trial in trials if trial["faults"]]
    results = {
        "kills": len(trials),
        "states": dict(sorted(Counter(f"{trial['operation']}: {trial['state']}" for trial in trials).items())),
        "left_files_to_clear": sum(trial["left_behind"] for trial in trials),
        "faulty": faulty,
    }
    save_results("sync_faults", results)
    print(results)
    sys.exit(bool(faulty))


if __name__ == "__main__":
    main()
