"""What the planner and the batcher gain on a streamed model, while people ask beside an `extract` run and an ingest.

    python -m benchmarks planning DATA --indexes FOLDER [--model NAME] [--rounds N]

Each turn has a new process and a fresh copy of the contracts' index. In a round, all contenders get the same questions
at the same times, and the order reverses from round to round.
"""

import shutil
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from benchmarks.computing import FIELDS
from benchmarks.rounds import in_new_process, ratio
from benchmarks.saved import save_results
from benchmarks.serial import taking_turns
from benchmarks.served import SMALL
from benchmarks.sets import argument_parser, asked, opened
from ragserve import RagPipeline
from ragserve.evaluation.load import burst, poisson, replay
from ragserve.index.cells import CELLS_FILE
from ragserve.placement.costs import Workload
from ragserve.placement.layout import Placement, Tuning
from ragserve.placement.planner import Planner
from ragserve.profiler.profiling import local_generator
from ragserve.units import MIB

# With `keep` given, a question fills in no form, and so is one prompt, as serial RAG expects.
SETTINGS = {"keep": 0.5, "max_tokens": 32, "max_context": 2048, "ram": "3GiB"}
BATCHES = {"defaults": None, "serial RAG": 8, "fixed batch": 4}
STEADY, BURST, HEAD_START_S = 8, 8, 3.0


@dataclass(frozen=True)
class StaticSplit(Planner):
    """Keeps one placement whatever the load."""

    placement: Placement | None = None

    def best(self, workload: Workload) -> Placement:
        return self.placement or super().best(workload)


def planner_for(name: str, planner: Planner, left_mib: int) -> Planner:
    """Serial RAG gets the planner's own best split for its batch, so that it is no weak baseline."""
    budget = replace(planner.budget, ram_bytes=planner.budget.reserved_ram_bytes + left_mib * MIB)
    planner = replace(planner, budget=budget, tuning=Tuning(batch=BATCHES[name]))
    if name != "serial RAG":
        return planner
    return StaticSplit(**vars(planner), placement=planner.best(Workload(BATCHES[name], 1024, 600, 32)))


def turn(given: Any, name: str, number: int) -> dict[str, Any]:
    questions = [question for question, _ in asked("contracts", given.data)][number * (STEADY + BURST) :]
    arrivals = poisson(given.rate, STEADY, number)
    arrivals += [STEADY / given.rate + at for at in burst(BURST)]
    done = Counter[str]()

    def progress(task: str, count: int, total: int) -> None:
        done[str(task)] = max(done[str(task)], count)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as behind:
        index = shutil.copytree(given.indexes / "contracts", f"{folder}/index", ignore=lambda *_: [CELLS_FILE])
        with RagPipeline(index=index, model=given.model, progress=progress, **SETTINGS) as rag:
            generator, contracts = local_generator(rag), rag.count()
            generator.restart(planner_for(name, generator.engine.adapter.planner, given.left_mib))
            rag.ask("Who signed it?", max_tokens=2)
            with taking_turns(rag, BATCHES[name]) if name == "serial RAG" else nullcontext():
                work = [behind.submit(rag.extract, FIELDS, "*.txt")]
                work.append(behind.submit(rag.ingest, given.data / "conversations/docs"))
                time.sleep(HEAD_START_S)
                report = replay(rag.submit, questions, arrivals)
            if report.errors or work[0].done():
                raise RuntimeError(f"the load did not last: {report.failures or work[0].exception()}")
            latencies_s = [outcome.latency_s for outcome in report.outcomes]
            return {
                "mean_s": fmean(latencies_s),
                "steady_s": fmean(latencies_s[:STEADY]),
                "burst_s": fmean(latencies_s[STEADY:]),
                "duration_s": report.duration_s,
                "rows_extracted": done["Reading the documents"],
                "documents_ingested": rag.count() - contracts,
                "ingest_ended": work[1].done(),
                "layers": rag.status().plan.layers,
            }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", default=f"{SMALL}:int8")
    parser.add_argument("--left-mib", type=int, default=176, help="RAM for the plan, beside the runtime and helpers")
    parser.add_argument("--rate", type=float, default=0.6, help="questions a second, before the burst")
    parser.add_argument("--rounds", type=int, default=4)
    given, rounds = parser.parse_args(), list[dict[str, Any]]()
    opened("contracts", given.data, given.indexes).close()
    for number in range(given.rounds):
        names = list(BATCHES)[:: -1 if number % 2 else 1]
        rounds.append({name: in_new_process(turn, given, name, number) for name in names})
        print(rounds[-1], flush=True)
        ratios = {name: ratio([one[name]["mean_s"] / one["defaults"]["mean_s"] for one in rounds]) for name in BATCHES}
        save_results("planning", {"ratios": ratios, "rounds": rounds})
    print(ratios)


if __name__ == "__main__":
    main()
