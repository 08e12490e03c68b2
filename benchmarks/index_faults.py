"""Kills the index's writer at seeded points, and starves it of disk. Linux only.

    python -m benchmarks index_faults

After each fault the index must open and verify, each document must be wholly old or wholly new in the store and in
both kinds of search, and a rerun must give what a clean run gives. The exit status is 1 if any of that fails.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from benchmarks.saved import save_results
from harness.embedders import WordEmbedder
from harness.mounts import PRIVATE_MOUNTS, ROOT, can_mount
from harness.store import Store
from ragserve import ingest
from ragserve.errors import KnowledgeBaseError
from ragserve.index import database, writer
from ragserve.index.partitions import Partitioning
from ragserve.records import Query

LAYOUT = Partitioning(target_size=16, probes=4)
PHASES = ("ingest", "remove", "compaction")
COMPACTION = {"compact", "rebalance"}


class Scenario:
    """An index of one version of a folder, and the folder's next version: edits, additions, a move and deletions."""

    def __init__(self, root: Path) -> None:
        self.documents, self.start = root / "documents", root / "start"
        for number in range(12):
            self._write(f"{'archive' if number < 7 else 'current'}/{number}.txt", number, "old")
        database.create(self.start)
        self.run("ingest", self.start)
        self.old = contents(self.start)
        for number in (0, 7, 8):
            self._write(f"{'archive' if number < 7 else 'current'}/{number}.txt", number, "new")
        for number in range(12, 28):
            self._write(f"current/{number}.txt", number, "new")
        (self.documents / "archive/1.txt").rename(self.documents / "current/1.txt")
        (self.documents / "archive/2.txt").unlink()
        self.clean = {}
        for operation in ("ingest", "remove"):
            index = self.copy(root / f"clean-{operation}")
            self.run(operation, index)
            self.clean[operation] = (contents(index), answers(index), stored_passages(index))

    def copy(self, index: Path) -> Path:
        shutil.rmtree(index, ignore_errors=True)
        return shutil.copytree(self.start, index)

    def run(self, operation: str, index: Path) -> None:
        with closing(Store(index, "words", WordEmbedder, layout=LAYOUT)) as knowledge:
            if operation == "remove":
                knowledge.remove([self.documents / "archive"])
            else:
                knowledge.ingest([self.documents])

    def check_interrupted(self, operation: str, index: Path) -> dict:
        """What is wrong with an index whose writer was stopped, and how far that writer had come."""
        found, new = contents(index), self.clean[operation][0]
        faults = problems(index) + [
            f"{source} is neither old nor new"
            for source in {*found, *self.old, *new}
            if found.get(source) not in (self.old.get(source), new.get(source))
        ]
        texts = {text for passages in found.values() for _, text in passages}
        with closing(Store(index, "words", WordEmbedder, layout=LAYOUT)) as knowledge:
            for mode in ("dense", "keyword"):
                if {source.text for source in knowledge.search([Query("note", 10_000, mode=mode)])[0]} != texts:
                    faults.append(f"{mode} search does not find exactly the stored passages")
        return {"state": "old" if found == self.old else "new" if found == new else "between", "faults": faults}

    def check_rerun(self, operation: str, index: Path) -> list[str]:
        self.run(operation, index)
        same = (contents(index), answers(index), stored_passages(index)) == self.clean[operation]
        with database.reading(index) as db:
            files = {f"{row[0]}.faiss" for row in db.execute("SELECT version FROM partitions")}
        tidy = files == {path.name for path in (index / "partitions").iterdir()}
        return problems(index) + ["a rerun differs from a clean run"] * (not same) + ["stray files"] * (not tidy)

    def _write(self, name: str, number: int, version: str) -> None:
        """Every other paragraph is the same in both versions."""
        paragraphs = []
        for position in range(10):
            draw = random.Random(f"{number} {position} {version * (position % 2)}")
            paragraphs.append(" ".join(["note", *("".join(draw.choices("abcdefg", k=3)) for _ in range(30))]))
        (self.documents / name).parent.mkdir(parents=True, exist_ok=True)
        (self.documents / name).write_text("\n\n".join(paragraphs))


def contents(index: Path) -> dict[str, list]:
    query = """SELECT source, title, text FROM documents JOIN occurrences ON document = documents.id
               JOIN passages ON passages.id = passage WHERE source IS NOT NULL ORDER BY source, position"""
    documents: dict[str, list] = {}
    with database.reading(index) as db:
        for source, title, text in db.execute(query):
            documents.setdefault(source, []).append((title, text))
    return documents


def stored_passages(index: Path) -> list:
    with database.reading(index) as db:
        return db.execute("SELECT digest, vector FROM passages LEFT JOIN vectors ON passage = id ORDER BY 1").fetchall()


def answers(index: Path) -> list:
    """Every passage's score in both kinds of search. Partitions may be drawn otherwise, so all of them are read."""
    queries = [Query("note abc fed gag", 10_000, mode=mode) for mode in ("dense", "keyword")]
    with closing(Store(index, "words", WordEmbedder, layout=LAYOUT)) as knowledge:
        return [sorted((s.source, s.text, round(s.score, 5)) for s in found) for found in knowledge.search(queries)]


def problems(index: Path) -> list[str]:
    return list(Store(index, "words", WordEmbedder, layout=LAYOUT).info().problems)


def commit_often() -> None:
    writer.COMMIT_INTERVAL_S, writer.EMBED_BATCH = 0, 8


def operation_of(phase: str, point: int) -> str:
    return PHASES[point % 2] if phase == "compaction" else phase


def run_traced(scenario: Scenario, operation: str, index: Path, phase: str, at_line: Callable[[], None]) -> None:
    """Calls `at_line` before each line of the ingest and the index, or only those in clustering and compaction."""
    packages = tuple(str(Path(module.__file__).parent) for module in (writer, ingest))
    compacting = 0

    def trace(frame, event, _):
        nonlocal compacting
        if not frame.f_code.co_filename.startswith(packages):
            return None
        if frame.f_code.co_name in COMPACTION:
            compacting += (event == "call") - (event == "return")
        if event == "line" and (phase == "compaction") == bool(compacting):
            at_line()
        return trace

    commit_often()
    sys.settrace(trace)
    try:
        scenario.run(operation, index)
    finally:
        sys.settrace(None)


def count_lines(scenario: Scenario, operation: str, index: Path, phase: str, count) -> None:
    def at_line() -> None:
        count.value += 1

    run_traced(scenario, operation, index, phase, at_line)


def die_at(scenario: Scenario, operation: str, index: Path, phase: str, line: int, at_once: bool) -> None:
    """If not `at_once`, another thread kills as soon as it can run: most often in the midst of a call to SQLite."""
    go = threading.Event()
    killer = threading.Thread(target=lambda: go.wait() and os.kill(os.getpid(), signal.SIGKILL), daemon=True)
    killer.start()
    lines = iter(range(line))

    def at_line() -> None:
        if next(lines, None) is None:
            go.set()
            if at_once:
                killer.join()

    run_traced(scenario, operation, index, phase, at_line)
    if go.is_set():
        killer.join()


def in_new_process(function: Callable, *arguments) -> int | None:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["harness.store", "harness.embedders"])
    process = context.Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def kill_trials(scenario: Scenario, index: Path, points: int) -> list[dict]:
    """`points` kills in each phase, spread over its length."""
    draw, trials, lengths = random.Random(0), [], {}
    for phase in PHASES:
        for point in range(points):
            operation = operation_of(phase, point)
            if (phase, operation) not in lengths:
                count = multiprocessing.get_context("forkserver").Value("q", 0, lock=False)
                in_new_process(count_lines, scenario, operation, scenario.copy(index), phase, count)
                lengths[phase, operation] = count.value
            line = int(lengths[phase, operation] * (point + draw.random()) / points)
            status = in_new_process(die_at, scenario, operation, scenario.copy(index), phase, line, draw.random() < 0.5)
            trial = {"phase": phase, "line": line} | scenario.check_interrupted(operation, index)
            trial["faults"] += scenario.check_rerun(operation, index)
            trial["faults"] += [f"it ended with status {status}, not killed"] * (status != -signal.SIGKILL)
            trials.append(trial)
    return trials


def full_disk_trials(points: int) -> list[dict]:
    """Runs `fill_disk` in a mount namespace, where it can have a small file system to itself."""
    code = f"from benchmarks.index_faults import *; print(json.dumps(fill_disk({points})))"
    command = [*PRIVATE_MOUNTS, sys.executable, "-c", code]
    return json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)


def fill_disk(points: int) -> list[dict]:
    """Leaves the writer from nothing up to nearly all that it needs, and checks the index while the disk is full."""
    commit_often()
    with tempfile.TemporaryDirectory() as root:
        scenario, disk = Scenario(Path(root)), Path(root, "disk")
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], check=True)
        index, ballast = disk / "index", disk / "ballast"

        def attempt(operation: str, free_bytes: int) -> str | None:
            ballast.unlink(missing_ok=True)
            scenario.copy(index)
            ballast.write_bytes(bytes(shutil.disk_usage(disk).free - free_bytes))
            try:
                scenario.run(operation, index)
            except KnowledgeBaseError as error:
                return str(error).replace(str(index), "INDEX")
            return None

        trials = []
        for operation in ("ingest", "remove"):
            enough = 2**16
            while attempt(operation, enough):
                enough = enough * 5 // 4
            for point in range(points):
                free_bytes = int(enough * (point / points) ** 1.5)
                trial = {"phase": operation, "free_bytes": free_bytes, "error": attempt(operation, free_bytes)}
                trial |= scenario.check_interrupted(operation, index)
                ballast.unlink()
                trial["faults"] += scenario.check_rerun(operation, index)
                trials.append(trial)
        subprocess.run(["umount", disk], check=True)
    return trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--points", type=int, default=50, help="faults in each phase")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        results = {"kills": kill_trials(Scenario(Path(root)), Path(root, "index"), arguments.points)}
    if can_mount():
        results["full_disk"] = full_disk_trials(arguments.points)
    else:
        print("full_disk: not run, since this user cannot mount a file system in a namespace")
    save_results("index_faults", results)
    for kind, trials in results.items():
        states = {state: sum(trial["state"] == state for trial in trials) for state in ("old", "between", "new")}
        print(f"{kind}: {len(trials)} trials left {states}; {sum(bool(t['faults']) for t in trials)} went wrong")
    sys.exit(any(trial["faults"] for trials in results.values() for trial in trials))


if __name__ == "__main__":
    main()
