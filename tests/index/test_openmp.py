import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("module", ["ragserve.retrieval", "ragserve.index.partitions"])
def test_faiss_as_it_is_packed_for_macos_is_imported_with_torchs_runtime(write, tmp_path, monkeypatch, module):
    write("site/faiss/__init__.py", "raise SystemExit(open(__path__[0] + '/.dylibs/libomp.dylib').read())")
    own = write("site/faiss/.dylibs/libomp.dylib", "its own")
    write("site/torch/__init__.py", "")
    write("site/torch/lib/libomp.dylib", "torch's")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}:{Path(__file__).parents[2]}")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for _ in range(2):
        done = subprocess.run([sys.executable, "-c", f"import {module}"], capture_output=True, text=True)
        assert done.stderr == "torch's\n"
    assert own.read_text() == "its own" and len(list((tmp_path / "cache/ragserve").iterdir())) == 1
