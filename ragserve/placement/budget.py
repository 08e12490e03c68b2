"""How much memory and how many cores there are, and how much of them the process may use."""

import logging
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from ragserve.memory.heap import rss_bytes
from ragserve.units import GIB, MIB, format_size, parse_size

log = logging.getLogger(__name__)

# The files that hold a group's limit and its usage, and the key of its page cache: version 2, then version 1.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_CGROUP_CPU_FILES = (("", ("cpu.max",)), ("cpu", ("cpu.cfs_quota_us", "cpu.cfs_period_us")))


@dataclass(frozen=True)
class Budget:
    """Ceilings for the whole process. `gpu_bytes` is None without a GPU.

    The reserved parts are not the planner's to place: libraries, helper models, the CUDA context and headroom.
    """

    ram_bytes: int
    gpu_bytes: int | None = None
    reserved_ram_bytes: int = 0
    reserved_gpu_bytes: int = 0
    spill_bytes: int = 4 * GIB


def ceiling(name: str, given: str | int | None, total_bytes: int, free_bytes: int) -> int:
    """The bytes that setting `name` allows: what was given, or else what is free less a margin."""
    if given is None:
        return int(free_bytes - max(0.05 * free_bytes, min(512 * MIB, 0.2 * free_bytes)))
    size_bytes = parse_size(given, total_bytes)
    if size_bytes <= free_bytes:
        return size_bytes
    usable = ceiling(name, None, total_bytes, free_bytes)
    log.warning("%s is %s, but only %s is free; using %s", name, given, *map(format_size, (free_bytes, usable)))
    return usable


def host_memory(root: Path = Path("/")) -> tuple[int, int]:
    """All the RAM, and what this process could hold in all. Container limits count, and page cache counts as free."""
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for controller, limit_file, usage_file, prefix in _CGROUP_FILES:
        for folder in _cgroup_folders(root, controller):
            with suppress(OSError, ValueError):  # Not mounted here, or "max".
                limit, used = int((folder / limit_file).read_text()), int((folder / usage_file).read_text())
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cache = sum(int(stat.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                total, free = min(total, limit), min(free, limit - used + cache)
    return total, min(total, free + rss_bytes())


def cpu_quota(root: Path = Path("/")) -> int | None:
    """The cores' worth of time that a container allows, rounded up, or None if it sets no limit."""
    quotas = []
    for controller, files in _CGROUP_CPU_FILES:
        for folder in _cgroup_folders(root, controller):
            with suppress(OSError, ValueError):  # Not mounted here, or "max".
                quota_us, period_us = (int(word) for file in files for word in (folder / file).read_text().split())
                quotas += [math.ceil(quota_us / period_us)] * (quota_us > 0)
    return min(quotas, default=None)


def watch_others() -> Callable[[], float]:
    """What it returns gives the share of the machine's cores that other programs have used since."""

    def others_s() -> float:
        times = psutil.cpu_times()
        busy_s = sum(getattr(times, kind, 0.0) for kind in ("user", "nice", "system", "steal"))
        return busy_s - time.process_time()

    started, before_s = time.perf_counter(), others_s()
    return lambda: max(0.0, (others_s() - before_s) / (time.perf_counter() - started) / (os.cpu_count() or 1))


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """The folder of this process's control group, and of each group above it."""
    try:
        memberships = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for group in (Path(path) for _, controllers, path in memberships if controller in controllers.split(",")):
        for level in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controller / level.relative_to("/")


def tune_threads() -> None:
    """Sets how many threads the libraries use, and how they wait.

    Call it before torch is imported, if possible. What the user has set stays as it is.
    """
    # By default an idle OpenMP thread spins for milliseconds, on a core that the other stage could be using.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # OpenMP counts the host's cores. So many threads use up a quota early in each period, and then all stall.
    quota = cpu_quota()
    if quota is None or "OMP_NUM_THREADS" in os.environ or quota >= (psutil.cpu_count(logical=False) or 1):
        return
    os.environ["OMP_NUM_THREADS"] = str(quota)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(min(quota, torch.get_num_threads()))
