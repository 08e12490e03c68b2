"""Host memory that comes straight from the system, and goes straight back."""

import mmap
from contextlib import suppress

import numpy as np
import numpy.typing as npt

HostBuffer = npt.NDArray[np.uint8]


def map_pages(size_bytes: int) -> HostBuffer:
    """Page-aligned zeros that return to the system when the last view of them goes."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return np.frombuffer(mmap.mmap(-1, max(size_bytes, 1)), np.uint8, size_bytes)
    pages = mmap.mmap(-1, max(size_bytes, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with suppress(AttributeError, OSError):  # Huge pages make direct reads and sweeps over the weights cheaper.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8, size_bytes)
