"""Right answers, seconds and memory of one generator, on 50 questions each of nq-open, hotpotqa-100 and tables.

    python -m benchmarks generators DATA --indexes FOLDER --model NAME [--label NAME] [--every N]

Seconds are the process's CPU time, retrieval included, with eight questions at once. A second run does only what is
missing, so `--every 3` tries a third of the questions first.
"""

import json
import resource
import time
from typing import Any

from benchmarks.saved import load_results, save_results
from benchmarks.sets import argument_parser, asked, opened, scored_part
from ragserve.evaluation.quality import contains_answer

SETS, QUESTIONS, AT_ONCE, MAX_TOKENS = ("nq-open", "hotpotqa-100", "tables"), 50, 8, 40


def summary(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "questions": len(rows),
        "right": {name: sum(row["right"] for row in rows if row["set"] == name) for name in SETS},
        "core_s_a_question": sum(row["core_s"] for row in rows) / len(rows),
        "peak_rss_gib": max(row["rss_kib"] for row in rows) / 2**20,
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--label", help="the model's name in the results")
    parser.add_argument("--every", type=int, default=1)
    arguments = parser.parse_args()
    label, path = arguments.label or arguments.model, arguments.indexes / "generators.jsonl"
    path.touch()

    def answered() -> list[dict[str, Any]]:
        return [row for row in map(json.loads, path.read_text().splitlines()) if row["label"] == label]

    for name in SETS:
        every, done = asked(name, arguments.data), {row["question"] for row in answered()}
        sample = [every[index * len(every) // QUESTIONS][0] for index in range(0, QUESTIONS, arguments.every)]
        if not (questions := [question for question in sample if question.text not in done]):
            continue
        with opened(name, arguments.data, arguments.indexes, model=arguments.model, max_tokens=MAX_TOKENS) as rag:
            rag.load()
            for group in (questions[at : at + AT_ONCE] for at in range(0, len(questions), AT_ONCE)):
                started_s = time.process_time()
                texts = [scored_part(each) for each in rag.ask_many([question.text for question in group])]
                costs = {"core_s": (time.process_time() - started_s) / len(group)}
                costs["rss_kib"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                with path.open("a") as file:
                    for question, text in zip(group, texts, strict=True):
                        row = {"label": label, "set": name, "question": question.text, "answer": text}
                        print(json.dumps(row | costs | {"right": contains_answer(text, question.answers)}), file=file)
    save_results("generators", load_results("generators") | {label: summary(answered())})
    print(summary(answered()))


if __name__ == "__main__":
    main()
