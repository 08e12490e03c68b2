"""How often a model answers rightly from the context that it is given, on the questions that were not tuned on.

    python -m benchmarks answers DATA --indexes FOLDER --model FILE [--keep 1] [--label NAME] [--minutes N]

Answers are added to FOLDER/answers.jsonl under the label, and a second run does only what is missing. It uses only
public names, so an earlier release on PYTHONPATH can answer under a label of its own, into `--answers`.
"""

import json
import math
import time
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.intervals import paired_interval
from benchmarks.saved import save_results
from benchmarks.sets import argument_parser, asked, opened, scored_part
from ragserve.evaluation.quality import contains_answer

WITH_ANSWERS = {"nq-open": 100, "hotpotqa-100": 50, "tables": 50}
WITH_REFERENCES = {"manuals": 10, "contracts": 10, "conversations": 10}
AT_ONCE, SHORT_TOKENS, LONG_TOKENS = 8, 40, 96


def overlap(answer: str, reference: str) -> float:
    """F1 of their words."""
    said, wanted = (
        Counter("".join(c if c.isalnum() else " " for c in text.lower()).split()) for text in (answer, reference)
    )
    return 2 * (said & wanted).total() / (said.total() + wanted.total())


def summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    groups, right = defaultdict(list), defaultdict(dict)
    for row in rows:
        groups[f"{row['label']}, {row['set']}"].append(row)
        if row["set"] in WITH_ANSWERS:
            right[row["label"]][row["question"]] = bool(row["score"])
    results: dict[str, Any] = {
        name: {"questions": len(own), **{key: fmean(row[key] for row in own) for key in ("score", "prompt_tokens")}}
        for name, own in sorted(groups.items())
    }
    for label in right.keys() - {"default"}:
        if both := sorted(right[label].keys() & right["default"].keys()):
            marks = ([right[each][question] for question in both] for each in ("default", label))
            results[f"default less {label}, of {len(both)}"] = asdict(paired_interval(*marks))
    return results


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--keep", type=float)
    parser.add_argument("--label", default="default")
    parser.add_argument("--answers", type=Path)
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no group of answers after this long")
    arguments = parser.parse_args()
    path, deadline = arguments.answers or arguments.indexes / "answers.jsonl", time.monotonic() + 60 * arguments.minutes
    path.touch()
    done = {(row["label"], row["question"]) for row in map(json.loads, path.read_text().splitlines())}
    settings = {"model": arguments.model} | ({"keep": arguments.keep} if arguments.keep else {})
    for name, count in (WITH_ANSWERS | ({} if arguments.keep else WITH_REFERENCES)).items():
        questions = asked(name, arguments.data)
        questions = [questions[index * len(questions) // count] for index in range(count)]
        questions = [(question, line) for question, line in questions if (arguments.label, question.text) not in done]
        max_tokens = SHORT_TOKENS if name in WITH_ANSWERS else LONG_TOKENS
        with opened(name, arguments.data, arguments.indexes, max_tokens=max_tokens, **settings) as rag:
            while questions and time.monotonic() < deadline:
                group, questions = questions[:AT_ONCE], questions[AT_ONCE:]
                futures = [rag.submit(question.text, history=question.history) for question, _ in group]
                for (question, line), future in zip(group, futures, strict=True):
                    text, tokens = scored_part(future.result()), future.result().usage.prompt_tokens
                    score = (
                        contains_answer(text, question.answers)
                        if name in WITH_ANSWERS
                        else overlap(text, line.get("reference") or " ".join(line["evidence"]))
                    )
                    row = {"label": arguments.label, "set": name, "question": question.text, "answer": text}
                    with path.open("a") as file:
                        print(json.dumps(row | {"score": float(score), "prompt_tokens": tokens}), file=file)
    results = summary([json.loads(line) for line in path.read_text().splitlines()])
    save_results("answers", results)
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
