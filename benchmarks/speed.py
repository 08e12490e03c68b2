"""Eight questions at once: ragserve against llama.cpp, on the same file, questions, output limit and cores.

    python -m benchmarks speed DATA --indexes FOLDER LLAMA [--sets NAME ...] [--model NAME] [--rounds N]

llama.cpp and ragserve's engine get ready-made prompts of five whole passages. The system finds and chooses its own
context, over HTTP. They take turns, and each round asks another eight of the questions that were not tuned on. Rounds
that results/speed.json already holds are kept, so a run can be resumed.
"""

import math
import os
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.llama_cpp import gguf, llama_server, submitter
from benchmarks.rounds import in_new_process, ratio
from benchmarks.saved import load_results, save_results
from benchmarks.served import LARGE, figures, peak_rss_bytes, serving
from benchmarks.sets import OUTSIDE, argument_parser, asked, opened
from benchmarks.speed_chart import draw
from ragserve import RagPipeline
from ragserve.evaluation.load import Submit, burst, replay
from ragserve.evaluation.questions import Question
from ragserve.pipeline.prompt import INSTRUCTIONS, write_messages
from ragserve.records import Answer, Message
from ragserve.server.client import Client
from ragserve.threads import LoopThread

AT_ONCE, MAX_TOKENS, RAM, ROUNDS, SLOT_STEP_TOKENS = 8, 40, "2GiB", 3, 256
Row = dict[str, Any]
Prompts = dict[str, list[Message]]


def timed(submit: Submit, questions: list[Question], pid: int | str) -> Row:
    return figures(replay(submit, questions, burst(AT_ONCE))) | {"peak_rss_bytes": peak_rss_bytes(pid)}


def engine_alone(index: Path, file: Path, questions: list[Question], prompts: Prompts) -> Row:
    """With no memory limit, like the peer."""
    with RagPipeline(index=index, model=str(file)) as rag:
        return timed(submitter(rag.parts.start(create_index=False).generator, prompts, MAX_TOKENS), questions, "self")


@dataclass
class Round:
    given: Any
    name: str
    number: int

    @cached_property
    def questions(self) -> list[Question]:
        every = [question for question, _ in asked(self.name, self.given.data)]
        return [every[(place * len(every) // AT_ONCE + self.number) % len(every)] for place in range(AT_ONCE)]

    def run(self) -> dict[str, Row]:
        given, index = self.given, self.given.indexes / self.name
        file, (prompts, longest_tokens) = gguf(given.llama_cpp, given.model, given.form), self._prompts()
        slot_tokens = SLOT_STEP_TOKENS * math.ceil((longest_tokens + MAX_TOKENS + 1) / SLOT_STEP_TOKENS)
        with llama_server(given.llama_cpp, given.model, given.form, slot_tokens) as (child, generator):
            peer = timed(submitter(generator, prompts, MAX_TOKENS), self.questions, child.process.pid)
        engine = in_new_process(engine_alone, index, file, self.questions, prompts)
        return {"llama.cpp": peer, "engine": engine, "system": self._system(index, file)}

    def _prompts(self) -> tuple[Prompts, int]:
        """With the tokens of the longest, so that the peer is given no more memory than it needs."""
        given = self.given
        # A pipeline sets OpenMP's spin count, which the peer must not inherit.
        with patch.dict(os.environ), opened(self.name, given.data, given.indexes, model=given.model, keep=1) as rag:
            contexts = [(each, rag.explain(each.text, history=each.history)) for each in self.questions]
            prompts = {q.text: write_messages(INSTRUCTIONS, q.history, context, q.text) for q, context in contexts}
            return prompts, max(len(rag.parts.chat().encode(messages)) for messages in prompts.values())

    def _system(self, index: Path, file: Path) -> Row:
        turns = {each.text: [*map(asdict, each.history)] for each in self.questions}
        warm_up = asked(self.name, self.given.data, reported=False)[0][0]
        settings = {"model": str(file), "ram": self.given.ram, "max_tokens": MAX_TOKENS}
        with serving(index, warm_up, **settings) as child, closing(LoopThread("the client")) as loop:

            def submit(question: str, on_text: Callable[[str], None]) -> Future[Answer]:
                return loop.submit(Client(child.url, None).ask(question, on_text, history=turns[question]))

            return timed(submit, self.questions, child.process.pid)


def ratios(rounds: list[dict[str, Row]]) -> dict[str, Any]:
    """The peer's figures over each other row's."""
    peer, *others = rounds[0]
    keys = ("mean_s", "slowest_s", "peak_rss_bytes")
    return {name: {key: ratio([one[peer][key] / one[name][key] for one in rounds]) for key in keys} for name in others}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("llama_cpp", type=Path, help="llama.cpp's source tree, built in its build folder")
    parser.add_argument("--sets", nargs="+", default=["nq-open", *OUTSIDE])
    parser.add_argument("--model", default=LARGE)
    parser.add_argument("--form", default="Q4_K_M")
    parser.add_argument("--ram", default=RAM)
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    given, results = parser.parse_args(), load_results("speed")
    races = results.setdefault(f"{given.model}, {given.form}, {given.ram}", {})
    for name in given.sets:
        rounds = races.get(name, {}).get("rounds", [])
        while len(rounds) < given.rounds:
            rounds.append(Round(given, name, len(rounds)).run())
            races[name] = {"ratios": ratios(rounds), "rounds": rounds}
            save_results("speed", results)
            print(name, {row: f"{own['mean_s']:.1f} s, {own['slowest_s']:.1f} s" for row, own in rounds[-1].items()})
    if charted := results.get(f"{LARGE}, Q4_K_M, {RAM}"):
        draw({name: race["rounds"] for name, race in charted.items()}, Path(__file__).parents[1] / "docs/speed.svg")


if __name__ == "__main__":
    main()
