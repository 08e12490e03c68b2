"""What the load benchmarks share: the question set, and a fresh server for each configuration."""

import argparse
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import tomlkit

from harness.servers import Child, started
from ragserve import RagPipeline
from ragserve.evaluation.load import LoadReport, bench
from ragserve.evaluation.quality import open_dataset
from ragserve.evaluation.questions import Question, read_questions

SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
EXPERTS = "ibm-granite/granite-3.1-1b-a400m-instruct"


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("dataset", type=Path, help="nq-open, in BEIR's layout")
    return parser


def prepare(dataset: Path) -> tuple[Path, list[Question]]:
    """The index of the data set, which is built if it must be, and its questions."""
    with open_dataset(dataset, RagPipeline) as rag:
        return rag.settings.index, read_questions(dataset / "queries.jsonl")


@contextmanager
def serving(index: Path, warm_up: Question, tuning: dict[str, Any] | None = None, **settings: Any) -> Iterator[Child]:
    """A server that has answered one short question, so that no measured request loads a kernel."""
    with tempfile.TemporaryDirectory() as name:
        config = Path(name) / "settings.toml"
        table = settings.pop("profile", {}) | ({"tuning": tuning} if tuning else {})
        config.write_text(tomlkit.dumps(settings | {"index": str(index), "profile": table}))
        with started(Path(name), "--config", config) as child:
            bench(child.url, [warm_up], [0.0], top_k=1, keep=0.2, max_tokens=2)
            yield child


def peak_rss_bytes(pid: int | str) -> int:
    """The high-water mark that Linux keeps for a process."""
    return 1024 * int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0])


def figures(report: LoadReport) -> dict[str, Any]:
    if report.errors or report.latency_s is None:
        raise RuntimeError(f"requests failed: {report.failures}")
    usages = [outcome.answer.usage for outcome in report.outcomes if outcome.answer]
    return {
        "mean_s": report.latency_s.mean,
        "slowest_s": max(outcome.latency_s for outcome in report.outcomes),
        "first_token_s": report.ttft_s and report.ttft_s.mean,
        "accuracy": report.accuracy,
        "prompt_tokens": fmean(usage.prompt_tokens for usage in usages),
        "completion_tokens": fmean(usage.completion_tokens for usage in usages),
        "latencies_s": [outcome.latency_s for outcome in report.outcomes],
    }
