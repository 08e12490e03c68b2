"""What holds for the tests of both tests/ and benchmarks/tests/."""

import gc
import os
import sys
from pathlib import Path

import pytest


def _has_gpu():
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg")):  # The second is WSL2's.
        return False
    import torch

    return torch.accelerator.is_available()


if not _has_gpu():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton then runs kernels on the CPU. It reads this on import.

try:
    from hypothesis import HealthCheck, settings
except ImportError:  # The GPU check runs its part of the suite where hypothesis may be missing.
    pass
else:
    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--share", default="1/1", help="run one of several shares of the tests, such as 2/4")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """Neighbours stay together, since they share their fixtures and their compiled kernels."""
    own, shares = map(int, config.getoption("share").split("/"))
    items[:] = [item for place, item in enumerate(items) if place // 8 % shares == own - 1]


def pytest_collection_finish():
    """Closing a pipeline collects garbage, which would otherwise walk every library that any test imports."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """Keeps the developer's settings out of the tests, and the tests' files out of the developer's cache."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("RAGSERVE_")]:
            patch.delenv(name)
        patch.setenv("HF_HOME", os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        if probe := sys.modules.get("ragserve.generation.probe"):
            # Beside another worker no probe would count as quiet and be kept, so each model's start would make one.
            patch.setattr(probe, "watch_others", lambda: lambda: 0.0)
        yield


@pytest.fixture(autouse=True)
def seeded_torch():
    """A test draws the same numbers whichever tests ran before it."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def empty_gpu():
    """Each test's streams are new, and torch keeps a cuBLAS workspace for each, of 32 MiB on an H100."""
    yield
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)
