import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_check import Report, run_jobs, watching_memory

ROOT = Path(__file__).parents[2]
# With no card to spoil a fork, the jobs can share one import of the peer's libraries.
SITE = """
import sys
sys.modules.update(faiss=None, pydantic=None, gguf=None, pynvml=None, llguidance=None)
if "benchmarks.gpu_check" in sys.orig_argv:
    import accelerate, transformers.models.llama.modeling_llama
"""


def test_the_gpu_check_runs_end_to_end_with_no_network_and_only_the_engines_libraries(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(SITE)
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path)}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    # One family of each way of loading: as stored, transposed first, and with its experts rearranged.
    families = "test_parity and (olmo2 or gpt2 or gpt_oss)"
    options = f"""--tiny --output {tmp_path}/report.json --tests='-k "{families}"'"""
    command = ["make", "gpu-check", f"GPU_PYTHON={sys.executable}", f"GPU_CHECK={options}"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["verdict"]["tests_passed"] > 0 and not report["verdict"]["unfinished"]
    assert all(report[f"ragserve, {shape} under 8 GiB"]["times_sooner_than_accelerate"] for shape in ("8B", "35B-A3B"))


def test_a_job_that_faults_or_hangs_keeps_what_it_had_found_and_spoils_no_other(tmp_path):
    def job(ending):
        yield {"found": 1}
        ending()

    endings = {"faults": lambda: os._exit(9), "hangs": lambda: time.sleep(60), "raises": lambda: 1 / 0, "ends": int}
    run_jobs(Report(tmp_path / "report.json", {}), {name: lambda end=end: job(end) for name, end in endings.items()}, 2)
    report = json.loads((tmp_path / "report.json").read_text())
    assert report["ends"] == {"found": 1} and report["hangs"] == {"found": 1, "unfinished": "its time ran out"}
    assert report["faults"] == {"found": 1, "error": "it ended with status 9"}
    assert "ZeroDivisionError" in report["raises"]["error"] and str(ROOT) not in report["raises"]["error"]


def test_a_card_whose_memory_nvidia_smi_cannot_tell_is_still_measured(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '[N/A]'\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    with watching_memory("0123") as used_gib:
        assert used_gib == []
