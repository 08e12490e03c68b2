"""What the planner, the batch policy and the profiler gain where both the model and the index exceed the RAM.

Every part saves as it goes, and a later run takes up where it stopped. Linux only.
"""

import os
import tempfile
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

from benchmarks import padded_index
from benchmarks.saved import load_results, save_results
from benchmarks.serial import taking_turns
from benchmarks.served import parser_for
from ragserve import RagPipeline
from ragserve.evaluation.arrivals import burst, steady
from ragserve.evaluation.metrics import paired_ratio
from ragserve.evaluation.questions import Question, read_questions
from ragserve.pipeline.profile_file import read_profile
from ragserve.placement.forecast import Workload
from ragserve.placement.layout import Placement, Tuning
from ragserve.placement.planner import Planner
from ragserve.profiler.calibration import Calibration, calibrate, local_generator, trial
from ragserve.profiler.profiling import profile, saturation_rate
from ragserve.profiler.simulation import simulate
from ragserve.records import no_progress
from ragserve.units import MIB

SETTINGS = {"top_k": 3, "keep": 1, "max_tokens": 32}
PADDING, CALIBRATING, LEFT_MIB = 1_000_000, 24, 176
# Arrivals, and their rate as a share of the rate that saturates the defaults. None is a burst.
PHASES = {"low": (4, 0.3), "rising": (7, 0.6), "high": (9, 0.9), "burst": (8, None), "falling": (4, 0.3)}
BY_HAND = {f"batch of {size}": Tuning(batch=size) for size in (4, 2, 8, 16)}
TAKING_TURNS = ("serial", "stages take turns")
BUDGETS_MIB, LOADS, PREDICTED_ARRIVALS = (128, 192, 512), (0.35, 0.5, 0.65), 16

Results = dict[str, Any]


@dataclass(frozen=True)
class StaticSplit(Planner):
    """Keeps one placement whatever the load."""

    placement: Placement | None = None

    def best(self, workload: Workload) -> Placement:
        return self.placement or super().best(workload)


def static_split(planner: Planner, workload: Workload) -> Planner:
    """The split is the planner's own best for that batch size, so that the baseline is not a weak one."""
    busy = replace(workload, requests=planner.tuning.batch or 8, longest_tokens=1024)
    return StaticSplit(**vars(planner), placement=planner.best(busy))


def contenders(calibration: Calibration, pick: Tuning) -> dict[str, Planner]:
    """The defaults run in the middle, between their closest rivals, so that the machine drifts least within a pair."""

    def tuned(tuning: Tuning) -> Planner:
        return replace(calibration.planner, tuning=tuning)

    serial = {f"serial, batch of {n}": tuned(Tuning(batch=n)) for n in (8, 2, 4)}
    return {
        "stages take turns": tuned(Tuning()),
        "static split": static_split(tuned(Tuning()), calibration.workload),
        **{name: static_split(planner, calibration.workload) for name, planner in serial.items()},
        "defaults": tuned(Tuning()),
        **({} if pick == Tuning() else {"profile's pick": tuned(pick)}),
        **{name: tuned(tuning) for name, tuning in BY_HAND.items()},
    }


def phased_arrivals(saturation: float, seed: int) -> list[float]:
    arrivals, start = [], 0.0
    for number, (count, load) in enumerate(PHASES.values()):
        own = steady(load * saturation, count, 10 * seed + number) if load else burst(count)
        arrivals += [start + at for at in own]
        start += count / ((load or 1) * saturation)
    return arrivals


@contextmanager
def past_the_page_cache() -> Iterator[None]:
    """A machine that is short of RAM has none to keep partitions' files in."""
    read = Path.read_bytes

    def read_and_drop(path: Path) -> bytes:
        data = read(path)
        if path.suffix == ".faiss":
            with path.open("rb", buffering=0) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return data

    with patch.object(Path, "read_bytes", read_and_drop):
        yield


def calibrated(rag: RagPipeline, left_mib: int, questions: list[Question]) -> Calibration:
    """With so much RAM for the plan, beside what the runtime and the helper models take."""
    planner = local_generator(rag).engine.adapter.planner
    budget = replace(planner.budget, ram_bytes=planner.budget.reserved_ram_bytes + left_mib * MIB)
    trial(rag, replace(planner, budget=budget, tuning=Tuning()), questions[-2:], burst(2))
    return calibrate(rag, [question.text for question in questions[:CALIBRATING]], no_progress)


def run_profile(open_pipeline: partial[RagPipeline], questions: list[Question], results: Results) -> Iterator[None]:
    if "profile" in results:
        return

    def open_short_of_ram(**settings: Any) -> RagPipeline:
        rag = open_pipeline(**settings)
        calibrated(rag, LEFT_MIB, questions[-4:])
        return rag

    with tempfile.TemporaryDirectory() as folder:
        output, started = Path(folder) / "profile.toml", time.perf_counter()
        report = profile(open_short_of_ram, output, questions, None, no_progress)
        results["profile"] = {
            "duration_s": time.perf_counter() - started,
            "verdict": report.verdict,
            "tuning": tomllib.loads(output.read_text())["profile"]["tuning"],
            "rate": report.rate,
            "candidates": {
                c.name: {"predicted_s": c.predicted_s, "measured_s": c.measured_s} for c in report.candidates
            },
        }
    yield


def mean_latencies(race: Results) -> dict[str, list[float]]:
    """Of each contender, in the rounds that all have finished."""
    runs, weights = race["by_phase_s"], [count for count, _ in PHASES.values()]
    rounds = min(map(len, runs.values()))
    return {name: [fmean(list(run.values()), weights) for run in own[:rounds]] for name, own in runs.items()}


def finalists(heats: Results) -> list[str]:
    """The defaults, between the closest rival to each of its mechanisms."""
    means = {name: fmean(own) for name, own in mean_latencies(heats).items()}
    serial = min((name for name in means if name.startswith("serial")), key=means.__getitem__)
    return [serial, "static split", "defaults", min(BY_HAND, key=means.__getitem__)]


def run_race(
    open_pipeline: partial[RagPipeline], questions: list[Question], results: Results, part: str, rounds: range
) -> Iterator[None]:
    """In a round, every contender gets the same questions at the same times. The order reverses each round."""
    with open_pipeline() as rag:
        calibration = calibrated(rag, LEFT_MIB, questions)
        race = results.setdefault(part, {"saturation_rate": saturation_rate(calibration), "by_phase_s": {}})
        planners = contenders(calibration, read_profile({"tuning": results["profile"]["tuning"]}).tuning)
        names = finalists(results["heats"]) if part == "final" else list(planners)
        race |= {"index": asdict(calibration.planner.index), "workload": asdict(calibration.workload)}
        for finished, number in enumerate(rounds):
            arrivals = phased_arrivals(race["saturation_rate"], number)
            for name in names[:: -1 if number % 2 else 1]:
                if len(runs := race["by_phase_s"].setdefault(name, [])) > finished:
                    continue
                is_serial, asked = name.startswith(TAKING_TURNS), questions[100 + number * len(arrivals) :]
                with taking_turns(rag, planners[name].tuning.batch) if is_serial else nullcontext():
                    latencies = iter(trial(rag, planners[name], asked, arrivals))
                runs.append({phase: fmean(next(latencies) for _ in range(n)) for phase, (n, _) in PHASES.items()})
                if not is_serial:  # The simulator knows no other way.
                    predicted_s = fmean(simulate(planners[name], calibration.exchanges, arrivals))
                    race.setdefault("predicted_s", {}).setdefault(name, []).append(predicted_s)
                race.setdefault("plans", {})[name] = {k: vars(rag.status().plan)[k] for k in ("layers", "partitions")}
                yield


def run_predictions(
    open_pipeline: partial[RagPipeline], questions: list[Question], results: Results, rounds: int
) -> Iterator[None]:
    """A round's predictions are made before its runs, and from other questions than they ask."""
    with open_pipeline() as rag:
        for turn, (number, left_mib) in enumerate(product(range(rounds), BUDGETS_MIB)):
            if len(runs := results.setdefault("predictions", {}).setdefault(f"{left_mib} MiB", [])) > number:
                continue
            own = questions[300 + turn * (CALIBRATING + len(LOADS) * PREDICTED_ARRIVALS) :]
            calibration, rows = calibrated(rag, left_mib, own), {}
            saturation = saturation_rate(calibration)
            for place, load in enumerate(LOADS):
                arrivals = steady(load * saturation, PREDICTED_ARRIVALS, len(LOADS) * number + place)
                predicted_s = fmean(calibration.simulate(Tuning(), arrivals))
                asked = own[CALIBRATING + place * len(arrivals) :]
                measured_s = fmean(trial(rag, calibration.planner, asked, arrivals))
                rows[str(load)] = {"rate": load * saturation, "predicted_s": predicted_s, "measured_s": measured_s}
            runs.append({"layers": rag.status().plan.layers, "loads": rows})
            yield


def show_race(race: Results) -> None:
    means, predicted = mean_latencies(race), race.get("predicted_s", {})
    if (rounds := len(means.get("defaults", ()))) < 2:
        return
    for name, own in race["by_phase_s"].items():
        ratio = paired_ratio(means[name], means["defaults"])
        cells = [f"{fmean(run[phase] for run in own[:rounds]):.2f}" for phase in PHASES]
        cells += [f"{fmean(means[name]):.2f}", f"{ratio.mean:.2f} ({ratio.low:.2f} to {ratio.high:.2f})"]
        if name in predicted:
            cells.append(f"{paired_ratio(predicted[name][:rounds], predicted['defaults'][:rounds]).mean:.2f}")
        print(f"| {name} | {' | '.join(cells)} |")


def show(results: Results) -> None:
    print(results.get("profile", {}).get("verdict", ""))
    for part in ("heats", "final"):
        if part in results:
            print(part)
            show_race(results[part])
    for name, own in results.get("predictions", {}).items():
        cells = []
        for load in own[0]["loads"]:
            ours, real = (fmean(run["loads"][load][key] for run in own) for key in ("predicted_s", "measured_s"))
            cells.append(f"{ours:.2f} s, {real:.2f} s ({ours / real - 1:+.0%})")
        print(f"| {name} | {own[-1]['layers']['ram']} | {' | '.join(cells)} |")


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("model", help="SmolLM2-135M-Instruct in Q8_0, as a GGUF file")
    parser.add_argument("index", type=Path, help="Where the padded index is kept; it is built if it is not there")
    parser.add_argument("--parts", nargs="*", choices=("profile", "predictions", "heats", "final"))
    parser.add_argument("--rounds", type=int, default=4, help="Of the heats, which every contender runs")
    parser.add_argument("--final-rounds", type=int, default=14, help="Of the closest rivals, on other arrivals")
    parser.add_argument("--prediction-rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3600, help="Start nothing more after so long")
    arguments = parser.parse_args()
    if not arguments.index.exists():
        padded_index.build(arguments.index, arguments.dataset, PADDING)
    open_pipeline = partial(RagPipeline, index=arguments.index, model=arguments.model, ram="2GiB", **SETTINGS)
    questions, results = read_questions(arguments.dataset / "queries.jsonl"), load_results("planning")
    rounds = range(arguments.rounds + arguments.final_rounds)
    parts = {
        "profile": run_profile,
        "predictions": partial(run_predictions, rounds=arguments.prediction_rounds),
        "heats": partial(run_race, part="heats", rounds=rounds[: arguments.rounds]),
        "final": partial(run_race, part="final", rounds=rounds[arguments.rounds :]),
    }
    chosen = parts if arguments.parts is None else arguments.parts
    stop_at = time.monotonic() + arguments.seconds
    with past_the_page_cache():
        for _ in (step for name in chosen for step in parts[name](open_pipeline, questions, results)):
            save_results("planning", results)
            if time.monotonic() > stop_at:
                break
    show(results)


if __name__ == "__main__":
    main()
