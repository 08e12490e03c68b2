"""The RAM that this process holds, and how the C libraries are kept from holding what nothing needs."""

import ctypes
import os
from contextlib import suppress

import psutil

_M_ARENA_MAX = -8


def rss_bytes() -> int:
    return psutil.Process().memory_info().rss


def bound_libraries() -> None:
    # glibc gives each thread a heap of its own, which keeps its peak, and which no other thread can reuse.
    call_glibc("mallopt", _M_ARENA_MAX, 1)
    # torch's oneDNN keeps code for up to 1,024 shapes, 55 MiB for the helper models. A few dozen are as fast.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")
    os.environ.setdefault("MKL_DISABLE_FAST_MM", "1")  # Or each thread that has ever embedded keeps MKL's buffers.


def trim() -> None:
    call_glibc("malloc_trim", 0)


def call_glibc(function: str, *arguments: int) -> None:
    with suppress(AttributeError, OSError, TypeError):  # Another C library lacks these, and has its own habits.
        getattr(ctypes.CDLL(None), function)(*arguments)
