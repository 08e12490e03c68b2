"""Holds each GPU kernel to the reference at a model's own sizes, once for each card and version of anything.

It does so in a child process, since a kernel that faults spoils its process's CUDA context for good. What the child
compiles stays in Triton's cache for the server.
"""

import hashlib
import importlib.metadata
import importlib.util
import json
import logging
import os
import pickle
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import torch

from ragserve.errors import first_line
from ragserve.kernels.cuda.card import Card
from ragserve.kernels.table import REFERENCE, Kernels
from ragserve.kernels.trials import Noise, Trial
from ragserve.weights.hub import cache_folder

log = logging.getLogger(__name__)

_MOST_ERROR = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_SECONDS_A_TRIAL = 60
_VERDICT = "verdict: "
_WRONG = "its results are wrong"


def checked_kernels(card: Card, device: torch.device, trials: Sequence[Trial], dtype: torch.dtype) -> Kernels:
    """The table for a model with these trials. A kernel that fails one is replaced by the reference, with a warning."""
    path = cache_folder() / "kernels" / f"{_identity(card, dtype)}.json"
    passed: set[str] = set()
    with suppress(OSError, ValueError, TypeError):
        passed = set(json.loads(path.read_bytes()))
    # Failures are not kept: the cause may be a missing compiler or a busy card, and may have been mended.
    if unknown := [trial for trial in trials if repr(trial) not in passed]:
        log.info("Compiling and checking the GPU's kernels for this model, which is done once")
        causes = dict(zip(unknown, _causes(unknown, card, device, dtype), strict=True))
        for cause in dict.fromkeys(filter(None, causes.values())):
            failed = ", ".join(dict.fromkeys(trial.name for trial in unknown if causes[trial] == cause))
            log.warning("The GPU kernels for %s cannot be used (%s), so plain torch runs them, slowly", failed, cause)
        passed |= {repr(trial) for trial, cause in causes.items() if not cause}
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(sorted(passed)))
    names = {trial.name for trial in trials} - {trial.name for trial in trials if repr(trial) not in passed}
    if not names:
        return REFERENCE
    from ragserve.kernels.cuda.table import cuda_kernels

    return cuda_kernels(card, names, replayable=all(trial.name in names for trial in trials))


def _missing_tool() -> str | None:
    """Triton builds its launcher from C in every process whose cache lacks it, and so needs these at any start."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed; it comes with torch's CUDA build for Linux, which Windows runs in WSL2"
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler; install gcc, or set CC to one"
    if not (Path(sysconfig.get_path("include", "posix_prefix")) / "Python.h").exists():
        return "Triton needs Python's C headers; install them, as the package python3-dev or python3-devel"
    return None


def _identity(card: Card, dtype: torch.dtype) -> str:
    versions = [(own.name, own.version) for own in importlib.metadata.distributions(name="triton")]
    driver, kernels = Path("/proc/driver/nvidia/version"), Path(__file__).parent
    files = [*sorted(kernels.glob("*.py")), *sorted(kernels.parent.glob("*.py")), driver]
    sources = [path.read_bytes() for path in files if path.exists()]
    parts = card, dtype, torch.__version__, versions, sources, _missing_tool()
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _causes(trials: list[Trial], card: Card, device: torch.device, dtype: torch.dtype) -> list[str]:
    """Why each trial failed, or nothing if it passed. If one ends the child, another child takes up those after it."""
    try:
        done = subprocess.run(
            [sys.executable, "-m", __name__],
            input=pickle.dumps((trials, card, device, dtype)),
            capture_output=True,
            timeout=_SECONDS_A_TRIAL * (len(trials) + 1),
            cwd=Path(__file__).parents[3],
        )
        output, ending = done.stdout, f"its check ended with status {done.returncode}"
        if last_words := _last_line((done.stderr or b"").decode(errors="replace")):
            ending += f": {last_words}"
    except subprocess.TimeoutExpired as error:
        output, ending = error.stdout or b"", "its check did not end"
    except OSError as error:
        return [f"the check could not start: {error.strerror}"] * len(trials)
    lines = output.decode(errors="replace").splitlines()
    causes = [line.removeprefix(_VERDICT) for line in lines if line.startswith(_VERDICT)]
    if not causes:  # It could not open the card, and another child would do no better.
        return [ending] * len(trials)
    del causes[0]
    if len(causes) < len(trials) and not (causes and "CUDA" in causes[-1]):
        causes.append(ending)
    return causes + (_causes(trials[len(causes) :], card, device, dtype) if len(causes) < len(trials) else [])


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]


def agrees(kernels: Kernels, trial: Trial, device: torch.device, dtype: torch.dtype) -> bool:
    pairs = zip(*(trial.results(table, Noise(device, dtype)) for table in (kernels, REFERENCE)), strict=True)
    return all(
        (ours.float() - theirs).norm() <= _MOST_ERROR[dtype] * ours.is_floating_point() * theirs.float().norm()
        for ours, theirs in pairs
    )


def _main(trials: list[Trial], card: Card, device: torch.device, dtype: torch.dtype) -> None:
    if device.index is not None:
        torch.accelerator.set_device_index(device.index)
    torch.zeros(1, device=device)
    print(_VERDICT, flush=True)  # The first is on the card itself.
    for trial in trials:
        try:
            from ragserve.kernels.cuda.table import cuda_kernels

            cause = "" if agrees(cuda_kernels(card, [trial.name]), trial, device, dtype) else _WRONG
        except Exception as error:  # Triton, its compilers and the driver each raise their own kinds.
            # Triton's compiler gives the place first, and the reason last.
            reason = _last_line(str(error)) if type(error).__name__ == "CompilationError" else first_line(error)
            cause = _missing_tool() or reason or type(error).__name__
        print(f"{_VERDICT}{cause}", flush=True)
        if "CUDA" in cause:  # The context may be spoilt, and the rest deserve a new one.
            return


if __name__ == "__main__":
    _main(*pickle.load(sys.stdin.buffer))
