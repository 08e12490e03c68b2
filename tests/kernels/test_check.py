"""The check that guards every Triton kernel. The GPU check runs these on the card."""

import pickle
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ragserve.kernels.cuda import check
from ragserve.kernels.table import REFERENCE
from ragserve.kernels.trials import gate, products, random_matrix, rms_norm
from ragserve.weights.formats import Q4_0, Q8_0
from tests.kernels.tables import INTERPRETED, make_table

TRIALS = [gate(50, "silu"), rms_norm(24), rms_norm(96), products(Q4_0, 32), products(Q8_0, 32)]
SABOTAGE = """
import os
from ragserve.kernels.cuda import pointwise, products

norm, multiply = pointwise.rms_norm, products.products
pointwise.rms_norm = lambda x, weight, epsilon: x if len(weight) == 96 else norm(x, weight, epsilon)
products.products = lambda card, x, ms: os._exit(9) if ms[0].format.name == "Q4_0" else multiply(card, x, ms)
"""


@pytest.fixture
def checked(tmp_path, monkeypatch):
    """Checks trials with a cache of its own. The child first runs any sitecustomize.py in `tmp_path`."""
    _, device = make_table("triton")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{Path(__file__).parents[2]}", prepend=":")
    return lambda trials: check.checked_kernels(INTERPRETED, device, trials, torch.float16)


def pass_every_trial(monkeypatch):
    """Returns the list of the trials that a child is asked to make."""
    asked = []

    def run(command, input, **options):
        asked.extend(trials := pickle.loads(input)[0])
        return subprocess.CompletedProcess(command, 0, f"{check._VERDICT}\n".encode() * (1 + len(trials)), b"")

    monkeypatch.setattr(check, "subprocess", SimpleNamespace(run=run))
    return asked


def test_a_kernel_that_faults_or_is_wrong_at_one_size_is_replaced_and_named(checked, tmp_path, monkeypatch, caplog):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE)
    kernels = checked(TRIALS)
    assert kernels.name == "triton (Q8_0, gate)" and kernels.rms_norm is REFERENCE.rms_norm
    assert [kernels.expands(random_matrix(format, 1, 32)) for format in (Q4_0, Q8_0)] == [True, False]
    assert "rms_norm cannot be used (its results are wrong)" in caplog.text
    assert "Q4_0 cannot be used (its check ended with status 9)" in caplog.text

    asked = pass_every_trial(monkeypatch)
    checked([*TRIALS, gate(64, "silu")])
    assert asked == [rms_norm(96), products(Q4_0, 32), gate(64, "silu")], "only what has not passed is checked again"


def test_without_a_c_compiler_the_reference_runs_even_if_the_kernels_once_passed(
    checked, tmp_path, monkeypatch, caplog
):
    with monkeypatch.context() as earlier:
        pass_every_trial(earlier)
        assert checked(TRIALS) is not REFERENCE
    # Triton's own builder, which the first launch on a card calls.
    (tmp_path / "sitecustomize.py").write_text(
        "import triton.runtime.build as build, triton.runtime.jit as jit\n"
        "jit.KernelInterface.__getitem__ = lambda *_: build.compile_module_from_src('int launcher;', 'launcher')\n"
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert checked(TRIALS) is REFERENCE
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "gate, rms_norm, Q4_0, Q8_0 cannot be used (Triton needs a C compiler; install gcc" in warning


def test_a_child_that_cannot_open_the_card_is_not_started_again(checked, monkeypatch, caplog):
    started = []
    monkeypatch.setattr(
        subprocess,
        "run",
        lambda line, **_: started.append(line) or subprocess.CompletedProcess(line, 1, b"", b"Traceback\nit is busy\n"),
    )
    assert checked(TRIALS) is REFERENCE
    assert len(started) == 1 and "its check ended with status 1: it is busy" in caplog.text


def test_without_triton_the_advice_is_not_to_install_a_compiler(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    monkeypatch.setenv("PATH", "")
    assert check._missing_tool().startswith("Triton is not installed")
