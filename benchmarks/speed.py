"""Eight questions at once: ragserve against llama.cpp, on the same file, questions, passages, output limit and cores.

The rows of a race take turns for several rounds. Rounds that results/speed.json already holds are kept, so a run can be
resumed.
"""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch
from urllib.request import urlopen

from benchmarks.llama_cpp import gguf, llama_server, submitter
from benchmarks.rounds import in_new_process, ratio
from benchmarks.saved import load_results, save_results
from benchmarks.served import EXPERTS, LARGE, figures, parser_for, peak_rss_bytes, prepare, serving
from benchmarks.speed_chart import draw
from ragserve import RagPipeline
from ragserve.evaluation.arrivals import burst
from ragserve.evaluation.load import bench, replay
from ragserve.evaluation.metrics import contains_answer
from ragserve.evaluation.questions import Question
from ragserve.pipeline.prompt import INSTRUCTIONS, write_messages
from ragserve.records import Message

AT_ONCE, MAX_TOKENS, RAM, ROUNDS = 8, 40, "2GiB", 3
Row = dict[str, Any]
Prompts = dict[str, list[Message]]


def engine_alone(index: Path, model: Path, questions: list[Question], prompts: Prompts) -> Row:
    """ragserve's generator on the peer's prompts, with no memory limit."""
    with RagPipeline(index=index, model=str(model)) as rag:
        submit = submitter(rag.parts.start(create_index=False).generator, prompts, MAX_TOKENS)
        return figures(replay(submit, questions, burst(AT_ONCE))) | {"peak_rss_bytes": peak_rss_bytes("self")}


class Benchmark:
    def __init__(self, dataset: Path, tree: Path) -> None:
        with patch.dict(os.environ):  # A pipeline sets OpenMP's spin count, which the peers must not inherit.
            self.index, self.questions = prepare(dataset)
        self.tree = tree

    def races(self) -> dict[str, dict[str, Callable[[], Row]]]:
        """In each, the first row is the one that the others are compared with."""
        races = {
            form: {"llama.cpp": partial(self.llama, form), "engine": partial(self.engine, form)}
            for form in ("Q4_K_M", "Q8_0", "F16")
        }
        races["Q4_K_M"]["system"] = self.system
        races["experts"] = {
            "llama.cpp": partial(self.llama, "Q4_K_M", EXPERTS),
            "engine": partial(self.engine, "Q4_K_M", EXPERTS),
            "system": lambda: self.system(model=str(gguf(self.tree, EXPERTS, "Q4_K_M"))),
        }
        races["without"] = {"nothing": self.system, "compression": partial(self.system, keep=1)}
        races["without"]["speculation"] = partial(self.system, tuning={"speculation": False})
        races["without"]["adaptive_batching"] = partial(self.system, tuning={"batch": AT_ONCE})
        races["offload"] = {"accelerate": self.accelerate, "system": partial(self.system, model=LARGE, ram="2.5GiB")}
        return races

    def system(self, **settings: Any) -> Row:
        settings = {"model": str(gguf(self.tree, LARGE, "Q4_K_M")), "ram": RAM, "max_tokens": MAX_TOKENS} | settings
        with serving(self.index, self.questions[-1], **settings) as child:
            row = figures(bench(child.url, self.questions, burst(AT_ONCE)))
            with urlopen(f"{child.url}/status") as response:
                status = json.load(response)
            own = {"layers": status["plan"]["layers"], "counters": status["counters"]}
            return row | own | {"peak_rss_bytes": peak_rss_bytes(child.process.pid)}

    def engine(self, form: str, model: str = LARGE) -> Row:
        return in_new_process(engine_alone, self.index, gguf(self.tree, model, form), self.questions, self.prompts)

    def llama(self, form: str, model: str = LARGE) -> Row:
        with llama_server(self.tree, model, form) as (child, generator):
            row = figures(replay(submitter(generator, self.prompts, MAX_TOKENS), self.questions, burst(AT_ONCE)))
            return row | {"peak_rss_bytes": peak_rss_bytes(child.process.pid)}

    def accelerate(self) -> Row:
        """A short trial of each dtype picks the one that would end the real batch soonest."""
        from benchmarks.offload import answer_in_one_batch

        prompts = [[asdict(message) for message in messages] for messages in self.prompts.values()]

        def run(dtype: str, batch: list[list[dict[str, str]]], max_tokens: int) -> Row:
            return in_new_process(answer_in_one_batch, LARGE, dtype, batch, max_tokens, "1.5GiB")

        def estimate_s(dtype: str) -> float:
            trial = run(dtype, [[{"role": "user", "content": "Count to ten."}]] * AT_ONCE, 3)
            step_s = trial["steps_s"][2] - trial["steps_s"][1]
            tokens = AT_ONCE * max(len(prompt[-1]["content"]) for prompt in prompts) / 4
            return max(trial["steps_s"][0] - step_s, 0) * tokens / trial["padded_tokens"] + MAX_TOKENS * step_s

        estimates_s = {dtype: estimate_s(dtype) for dtype in ("bfloat16", "float32")}
        dtype = min(estimates_s, key=estimates_s.__getitem__)
        result = run(dtype, prompts, MAX_TOKENS)
        latencies_s = [result["steps_s"][length - 1] for length in result["lengths"]]
        right = [contains_answer(text, q.answers) for text, q in zip(result["texts"], self.questions, strict=False)]
        return {
            "mean_s": fmean(latencies_s),
            "slowest_s": max(latencies_s),
            "first_token_s": result["steps_s"][0],
            "accuracy": fmean(right),
            "completion_tokens": fmean(result["lengths"]),
            "latencies_s": latencies_s,
            "peak_rss_bytes": result["peak_rss_bytes"],
            "dtype": dtype,
            "estimates_s": estimates_s,
        }

    @cached_property
    def prompts(self) -> Prompts:
        """What ragserve sends its model without compression. The peers get it ready made, and do no retrieval."""
        with patch.dict(os.environ), RagPipeline(index=self.index, model=LARGE, keep=1, top_k=5) as rag:
            texts = [question.text for question in self.questions[:AT_ONCE]]
            return {text: write_messages(INSTRUCTIONS, (), rag.explain(text), text) for text in texts}


def ratios(rounds: list[dict[str, Row]]) -> dict[str, Any]:
    """The first row's figures over each other row's."""
    first, *others = rounds[0]
    keys = ("mean_s", "slowest_s", "peak_rss_bytes")
    return {name: {key: ratio([one[first][key] / one[name][key] for one in rounds]) for key in keys} for name in others}


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source tree, built in its build folder")
    parser.add_argument(
        "--races", nargs="+", default=["Q4_K_M", "Q8_0", "F16", "experts"], help="Also: without, offload"
    )
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    arguments = parser.parse_args()
    results, races = load_results("speed"), Benchmark(arguments.dataset, arguments.llama_cpp).races()
    for race in arguments.races:
        rounds = results.get(race, {}).get("rounds", [])
        while len(rounds) < arguments.rounds:
            rounds.append({name: measure() for name, measure in races[race].items()})
            results[race] = {"ratios": ratios(rounds), "rounds": rounds}
            save_results("speed", results)
            print(
                race,
                {name: f"{row['mean_s']:.1f} s, {row['slowest_s']:.1f} s" for name, row in rounds[-1].items()},
                flush=True,
            )
    if "Q4_K_M" in results:
        draw(results["Q4_K_M"]["rounds"], Path(__file__).parents[1] / "docs" / "speed.svg")


if __name__ == "__main__":
    main()
