"""The GPU check: correctness first, then a dense 8B and a 35B-A3B shape at 4 bits under caps, beside accelerate.

It needs no network or model, and ends within nine minutes. Every result is saved as it comes in one file, which holds
no path or name of this machine. It fails if a test does or a cap is exceeded; speeds are reported beside their aims.
"""

import argparse
import json
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from benchmarks.gpu_runs import (
    Figures,
    Setting,
    check_kernels,
    describe_card,
    run_accelerate,
    run_encoder,
    run_ragserve,
)
from benchmarks.shapes import SHAPES
from ragserve.units import GIB

AIMS = {"share_of_bandwidth": 0.7, "share_of_link": 0.9, "times_sooner_than_accelerate": 5}
TESTS = (
    *(f"tests/kernels/test_{name}.py" for name in ("steps", "cuda", "check")),
    *(f"tests/generation/{name}.py" for name in ("running/test_graphs", "running/test_host", "test_parity")),
    "tests/device/test_contract.py",
    "tests/models/test_encoder.py",
)
# Under 4 GiB the dense shape is streamed. The most telling runs come first, as time may run out.
RUNS = (("8B", 8), ("35B-A3B", 8), ("8B", 4), ("35B-A3B", 12), ("8B", 12))
_PEER_CAP_GIB, _RUNS_BEFORE_PEER = 8, 3
_CORRECTNESS_SHARE, _ENCODER_SHARE, _RUN_SHARE = 0.4, 0.12, 0.25

Job = Callable[[], Figures]


@dataclass
class Report:
    path: Path
    results: dict[str, dict[str, Any]]

    def add(self, name: str, figures: dict[str, Any]) -> None:
        # The home folder's name is often its owner's.
        text = json.dumps(figures).replace(str(Path(__file__).parents[1]), ".").replace(f"{Path.home()}/", "~/")
        figures = json.loads(text, parse_float=lambda number: float(f"{float(number):.4g}"))
        self.results.setdefault(name, {}).update(figures)
        print(f"{name}: {json.dumps(figures)}", flush=True)
        self.path.with_suffix(".partial").write_text(json.dumps(self.results, indent=1) + "\n")
        self.path.with_suffix(".partial").replace(self.path)


def run_jobs(report: Report, jobs: dict[str, Job], seconds: float) -> None:
    """Side by side, each in a process of its own, so that neither a fault nor a hang loses the rest."""
    deadline, running = time.monotonic() + seconds, {}
    for name, job in jobs.items():
        ours, theirs = multiprocessing.Pipe(duplex=False)
        running[ours] = name, multiprocessing.get_context("fork").Process(target=_send, args=(job, theirs))
        running[ours][1].start()
        theirs.close()
    try:
        while running and (ready := wait(list(running), max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                name, process = running[pipe]
                try:
                    report.add(name, pipe.recv())
                except EOFError:
                    del running[pipe]
                    process.join()
                    if process.exitcode:
                        report.add(name, {"error": f"it ended with status {process.exitcode}"})
    finally:
        for name, process in running.values():
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.join()
            report.add(name, {"unfinished": "its time ran out"})


def _send(job: Job, pipe: Connection) -> None:
    os.setpgid(0, 0)  # So that its own children end with it.
    try:
        for figures in job():
            pipe.send(figures)
    except Exception:
        pipe.send({"error": traceback.format_exc(limit=-8)})


def run_tests(share: str, options: list[str], seconds: float) -> Figures:
    """One share of the tests. pytest is interrupted in time to say how far it came."""
    command = [sys.executable, "-m", "pytest", "-q", "-rfE", "--tb=short", "-p", "no:cacheprovider", f"--share={share}"]
    environment = os.environ | {"OMP_NUM_THREADS": "2", "COLUMNS": "240"}
    with subprocess.Popen([*command, *TESTS, *options], stdout=subprocess.PIPE, text=True, env=environment) as pytest:
        try:
            output = pytest.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            pytest.send_signal(signal.SIGINT)
            yield {"unfinished": "its time ran out"}
            output = pytest.communicate()[0]
    counts = re.findall(r"(\d+) (passed|failed|skipped|error)", output.strip().rpartition("\n")[2])
    yield {outcome: int(count) for count, outcome in counts if outcome != "error"}
    if failures := re.findall(r"^(?:FAILED|ERROR) (.*)", output, re.MULTILINE):
        yield {"error": failures[:20], "details": output.partition("\n=")[2][:4000]}
    elif pytest.returncode not in (0, 2, 5):  # Passed, interrupted, or given no test.
        yield {"error": output[-2000:]}


@contextmanager
def watching_memory(uuid: str | None) -> Iterator[list[float]]:
    """The GiB in use on the card by NVML, ten times a second, above what was in use before. Empty if it cannot tell."""
    used: list[float] = []
    command, before = ["nvidia-smi", f"--id=GPU-{uuid}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"], ""
    with suppress(OSError, subprocess.SubprocessError):
        before = subprocess.check_output(command, text=True, timeout=10).strip() if uuid else ""
    if not before.isdigit():  # Some cards and containers give "[N/A]".
        yield used
        return
    with subprocess.Popen([*command, "--loop-ms=100"], stdout=subprocess.PIPE, text=True) as watcher:
        samples = ((int(line) - int(before)) / 1024 for line in watcher.stdout or () if line.strip().isdigit())
        reader = threading.Thread(target=used.extend, args=(samples,))
        reader.start()
        try:
            yield used
        finally:
            watcher.terminate()
            reader.join()


def check(report: Report, setting: Setting, seconds: float, test_options: list[str]) -> None:
    deadline = time.monotonic() + seconds
    run_jobs(report, {"card": partial(describe_card, setting)}, 60)
    if "device" not in report.results["card"]:
        return
    uuid, shares = report.results["card"].pop("uuid"), max(1, min((os.cpu_count() or 1) // 2, 6))
    report.add("aims", AIMS)
    jobs: dict[str, Job] = {f"kernels for {shape}": partial(check_kernels, setting, shape) for shape in SHAPES}
    if uuid:  # The time goes to what only a card can run.
        test_options = ["-k", "not cpu and not avx and not simulated and not replaying", *test_options]
    for share in (f"{number + 1}/{shares}" for number in range(shares)):
        jobs[f"tests {share}"] = partial(run_tests, share, test_options, _CORRECTNESS_SHARE * seconds - 10)
    run_jobs(report, jobs, _CORRECTNESS_SHARE * seconds)

    run_jobs(report, {"encoder": partial(run_encoder, setting)}, _ENCODER_SHARE * seconds)

    ours = [("ragserve", run_ragserve, *run) for run in (RUNS[:2] if setting.tiny else RUNS)]
    theirs = [("accelerate", run_accelerate, shape, _PEER_CAP_GIB) for shape in SHAPES]
    for engine, run, shape, cap_gib in [*ours[:_RUNS_BEFORE_PEER], *theirs, *ours[_RUNS_BEFORE_PEER:]]:
        name, left_s = f"{engine}, {shape} under {cap_gib} GiB", deadline - time.monotonic()
        with watching_memory(uuid) as used_gib:
            run_jobs(report, {name: partial(run, setting, shape, cap_gib)}, min(left_s, _RUN_SHARE * seconds))
        if used_gib:
            exceeded = engine == "ragserve" and max(used_gib) > cap_gib
            report.add(name, {"peak_gib": max(used_gib)} | ({"error": "the peak exceeded the cap"} if exceeded else {}))
        elif uuid:
            report.add(name, {"peak_gib": "nvidia-smi did not say"})
        own = name.replace("accelerate", "ragserve")
        if own != name and all("answer_s" in report.results[key] for key in (name, own)):
            times = report.results[name]["answer_s"] / report.results[own]["answer_s"]
            report.add(own, {"times_sooner_than_accelerate": times})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--seconds", type=float, default=510)
    parser.add_argument("--tests", type=shlex.split, default=[], help="more options for pytest")
    parser.add_argument("--tiny", action="store_true", help=Setting.__doc__)
    arguments, in_ram = parser.parse_args(), Path("/dev/shm")
    report = Report(arguments.output, {})
    # Every tensor is read from these few files, so they are kept in RAM where there is room.
    has_room = in_ram.is_dir() and shutil.disk_usage(in_ram).free > 2 * GIB
    with tempfile.TemporaryDirectory(dir=in_ram if has_room else None) as folder:
        try:
            check(report, Setting(Path(folder), arguments.tiny), arguments.seconds, arguments.tests)
        except Exception:  # What has been found still deserves its verdict.
            report.add("the check itself", {"error": traceback.format_exc(limit=-8)})
    failed = [name for name, figures in report.results.items() if figures.get("error") or figures.get("warnings")]
    unfinished = [name for name, figures in report.results.items() if "unfinished" in figures]
    tests = sum(figures.get("passed", 0) for figures in report.results.values())
    report.add("verdict", {"tests_passed": tests, "failed": failed, "unfinished": unfinished})
    print(f"The results are in {arguments.output}.")
    if failed or not tests:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
