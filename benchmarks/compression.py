"""What compression keeps of the answers, what it costs, and whether a model answers as well from what is left.

    python -m benchmarks compression DATA --indexes FOLDER [--only PART ...] [--minutes N]

Results are saved after each data set and each group of answers, and a second run does only what is missing.
"""

import argparse
import json
import math
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

from tokenizers import Tokenizer

import ragserve
from benchmarks.saved import load_results, save_results
from harness.store import Store
from ragserve.compression import KEEP_FLOOR, Compressor, Scorer, kept_text, load_scorer
from ragserve.config import MULTILINGUAL_EMBEDDER, Settings
from ragserve.evaluation import Question, answer_in_context, contains_answer, paired_interval
from ragserve.evaluation.beir import CORPUS, read_beir
from ragserve.hub import fetch_helper
from ragserve.records import Query, Source

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEEP = 0.25
# fit_compression.py takes nq-open from question 500 on. XQuAD is in order of article, so it is sampled throughout.
REPORTED = {
    "nq-open": slice(300),
    "hotpotqa-100": slice(100),
    "xquad-de": slice(0, None, 8),
    "xquad-zh": slice(0, None, 8),
}
TIMED_QUESTIONS = 40
IN_FLIGHT = 16
MAX_TOKENS = 40

Method = Callable[[str, list[Source]], list[Source]]


@cache
def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(str(fetch_helper(MODEL) / "tokenizer.json"))


@cache
def default_scorer() -> Scorer:
    return load_scorer(Settings().scorer)


def count_tokens(texts: Sequence[str]) -> list[int]:
    return [len(tokenizer().encode(text, add_special_tokens=False)) for text in texts]


def indexed(dataset: Path, indexes: Path) -> Path:
    """The folder of the data set's index, which is built the first time."""
    embedder = MULTILINGUAL_EMBEDDER if dataset.name.startswith("xquad") else None
    with closing(Store.open(indexes / dataset.name, embedder=embedder, create=True)) as knowledge:
        if not knowledge.documents():
            knowledge.ingest([dataset / CORPUS])
    return indexes / dataset.name


def retrieve(dataset: Path, indexes: Path, questions: Sequence[Question]) -> list[list[Source]]:
    with closing(Store.open(indexed(dataset, indexes))) as knowledge:
        return knowledge.search([Query(question.text) for question in questions])


def context_tokens(sources: Sequence[Source]) -> int:
    return sum(count_tokens([part for source in sources for part in (source.title, kept_text(source))]))


def whole(question: str, sources: list[Source]) -> list[Source]:
    return [replace(source, kept=((0, len(source.text)),)) for source in sources]


def cut_off(question: str, sources: list[Source]) -> list[Source]:
    """The baseline: passages in rank order, up to the last token of the budget."""
    budget, kept = int(KEEP * context_tokens(whole(question, sources))), []
    for source in sources:
        budget -= count_tokens([source.title])[0]
        if offsets := tokenizer().encode(source.text, add_special_tokens=False).offsets[: max(budget, 0)]:
            kept.append(replace(source, kept=((0, offsets[-1][1]),)))
            budget -= len(offsets)
    return kept


def compressing(scorer: Scorer) -> dict[str, Method]:
    compress = partial(Compressor(scorer, count_tokens).compress, keep=KEEP)
    return {"without_scorer": partial(compress, score=False), "with_scorer": compress}


def measure_contexts(dataset: Path, indexes: Path) -> dict[str, Any]:
    beir = read_beir(dataset)
    questions = beir.questions[REPORTED[dataset.name]]
    retrieved = retrieve(dataset, indexes, questions)
    scored: list[float] = []

    def scorer(pairs: Sequence[tuple[str, str]]) -> Sequence[float]:
        logits = default_scorer()(pairs)
        scored.extend(logits)
        return logits

    def has_all_relevant(question: Question, sources: list[Source]) -> bool:
        return beir.grades[question.id].keys() <= {beir.document_ids[source.page - 1] for source in sources}

    methods = {"whole": whole, "cut_off": cut_off, **compressing(scorer)}
    contexts = {name: list(map(method, (q.text for q in questions), retrieved)) for name, method in methods.items()}
    found = {name: list(map(answer_in_context, questions, kept)) for name, kept in contexts.items()}
    result = {"questions": len(questions), "keep": KEEP, "sentences_scored": len(scored) / len(questions)}
    for name, kept in contexts.items():
        result[name] = {
            "tokens": fmean(map(context_tokens, kept)),
            "answer_in_context": fmean(found[name]),
            "all_relevant_passages": fmean(map(has_all_relevant, questions, kept)),
        }
    for name in ("without_scorer", "with_scorer"):
        result[name]["against_cut_off"] = asdict(paired_interval(found[name], found["cut_off"]))
    return result


def measure_speed(dataset: Path, indexes: Path) -> dict[str, Any]:
    """Mean seconds to compress one question's passages."""
    questions = read_beir(dataset).questions[: TIMED_QUESTIONS + 1]
    warm_up, *timed = zip((q.text for q in questions), retrieve(dataset, indexes, questions), strict=True)
    result = {"questions": len(timed)}
    for name, method in compressing(default_scorer()).items():
        method(*warm_up)
        start = time.perf_counter()
        for text, sources in timed:
            method(text, sources)
        result[f"{name}_s"] = (time.perf_counter() - start) / len(timed)
    return result


def measure_accuracy(dataset: Path, indexes: Path, deadline: float) -> None:
    """Each group of questions is answered both ways before the next, so a partial result is paired too."""
    questions = read_beir(dataset).questions[REPORTED[dataset.name]]
    setup = {"model": MODEL, "max_tokens": MAX_TOKENS, "keep": KEEP_FLOOR}
    keeps = {"floor": KEEP_FLOOR, "whole": 1}
    result = load_results("compression").get("accuracy") or {**setup, "questions": 0}
    if not setup.items() <= result.items():
        raise SystemExit(f'the saved answers are not for {setup}; delete "accuracy" from the results to start again')
    if result["questions"] == len(questions):
        return
    with ragserve.RagPipeline(index=indexed(dataset, indexes), model=MODEL, max_tokens=MAX_TOKENS) as rag:
        while (group := questions[result["questions"] :][: IN_FLIGHT // len(keeps)]) and time.monotonic() < deadline:
            futures = {name: [rag.submit(q.text, keep=keep) for q in group] for name, keep in keeps.items()}
            result["questions"] += len(group)
            for name in keeps:
                tally = result.setdefault(name, {"right": "", "all_prompt_tokens": 0, "in_context": 0})
                for question, future in zip(group, futures[name], strict=True):
                    answer = future.result()
                    tally["right"] += str(int(contains_answer(answer.text, question.answers)))
                    tally["all_prompt_tokens"] += answer.usage.prompt_tokens
                    tally["in_context"] += answer_in_context(question, answer.sources)
                    print(question.id, name, tally["right"][-1], repr(answer.text), flush=True)
                tally["accuracy"] = tally["right"].count("1") / result["questions"]
            right = ([mark == "1" for mark in result[name]["right"]] for name in keeps)
            result["floor_against_whole"] = asdict(paired_interval(*right))
            save("accuracy", result)


def save(part: str, result: dict[str, Any]) -> None:
    save_results("compression", load_results("compression") | {part: result})


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder of data sets, each in BEIR's layout")
    parser.add_argument("--indexes", type=Path, required=True, help="where an index of each data set is kept")
    return parser


def main() -> None:
    parts = [*REPORTED, "speed", "accuracy"]
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no group of answers after this long")
    arguments = parser.parse_args()
    data, indexes, deadline = arguments.data, arguments.indexes, time.monotonic() + 60 * arguments.minutes
    for part in arguments.only:
        if part == "accuracy":
            measure_accuracy(data / "nq-open", indexes, deadline)
        elif part == "speed" and part not in load_results("compression"):
            save(part, measure_speed(data / "nq-open", indexes))
        elif part not in load_results("compression"):
            save(part, measure_contexts(data / part, indexes))
        print(part, json.dumps(load_results("compression").get(part)), flush=True)


if __name__ == "__main__":
    main()
