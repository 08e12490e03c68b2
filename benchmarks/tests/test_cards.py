"""What the kernels take of each card that we name, and what a pass launches and moves. Neither needs a card."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from benchmarks.compiled import SHARED_KIB, sources_digest
from benchmarks.launches import count_decode
from benchmarks.saved import load_results
from benchmarks.shapes import DENSE_8B, described
from ragserve.kernels import cuda


def compiled(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.compiled", *arguments]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def too_large(capability, kernels):
    limit = 1024 * SHARED_KIB[int(capability)]
    return {name: own for name, own in kernels.items() if own["spilled_bytes"] or own["shared_bytes"] > limit}


@pytest.mark.parametrize("capability", map(str, SHARED_KIB))
def test_every_kernel_fits_the_card_with_no_spills(capability):
    """Compiling them all takes minutes, so the saved figures stand until the kernels change. `make kernels` saves."""
    saved = load_results("compiled")
    kernels = (saved["cards"] if saved.get("sources") == sources_digest() else compiled(capability))[capability]
    sources = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    assert set(kernels) == set(re.findall(r"def (\w+_kernel)\(", sources))
    assert not too_large(capability, kernels)


def test_the_installed_triton_compiles_the_commonest_kernels():
    kernels = compiled("86", "--only", "Q4_K")["86"]
    assert kernels["product_kernel"]["forms"] >= 4 and not too_large(86, kernels)


def test_a_decoding_pass_of_the_8b_shape_launches_few_kernels_and_moves_little_but_its_weights():
    count = count_decode(described(DENSE_8B))
    assert count.launches.total() <= 400
    assert 1 <= count.moved_bytes / count.needed_bytes <= 1.15
