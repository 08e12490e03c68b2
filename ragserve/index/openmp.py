"""Makes FAISS use torch's OpenMP. On macOS each brings its own copy, and two in one process crash it."""

import importlib.util
import shutil
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

from ragserve.weights.hub import cache_folder


def share_runtime() -> None:
    """FAISS finds OpenMP by a path beside itself. So a copy of FAISS is imported, in which that path is a link."""
    faiss, torch = (Path(str(getattr(importlib.util.find_spec(name), "origin", ""))) for name in ("faiss", "torch"))
    own, shared = faiss.parent / ".dylibs/libomp.dylib", torch.parent / "lib/libomp.dylib"
    if not (own.exists() and shared.exists()) or own.samefile(shared):
        return
    folder = cache_folder() / f"faiss-{zlib.crc32(f'{own}{own.stat().st_mtime_ns}{shared}'.encode()):08x}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            copy = shutil.copytree(faiss.parent, Path(scratch, "new/faiss"), ignore=shutil.ignore_patterns(own.name))
            (copy / own.relative_to(faiss.parent)).symlink_to(shared)
            with suppress(OSError):  # Another process was quicker.
                copy.parent.rename(folder)
    sys.path.insert(0, str(folder))
