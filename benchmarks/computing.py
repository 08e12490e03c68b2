"""How right and how quick computed answers and `extract` are, on the questions that were not tuned on.

    python -m benchmarks computing DATA --indexes FOLDER --model FILE PART... [--tuning] [--every N]

`tables` scores answers with and without computing, `clauses` looks for the gold evidence among a cell's sources, `law`
prints cells to read, `absent` asks for what documents do not state, `sets` counts the ordinary questions that are taken
for ones about a set, and `speed` and `beside` are timed. For `speed`, `--ram` makes the model stream, and `--peer` is a
llama-server on the same file.
"""

import json
import shutil
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.saved import load_results, save_results
from benchmarks.sets import argument_parser, asked, opened, scored_part
from ragserve import CancelledError, RagPipeline
from ragserve.computing.export import shown
from ragserve.computing.sets import set_form
from ragserve.evaluation.quality import contains_answer, facts_in_context
from ragserve.generation.protocol import unheard
from ragserve.generation.remote import RemoteGenerator
from ragserve.index.cells import CELLS_FILE
from ragserve.pipeline.prompt import INSTRUCTIONS, write_messages
from ragserve.pipeline.steps import Steps
from ragserve.records import EVERYTHING, Sampling

FIELDS = {
    "law": "Which law governs the agreement?",
    "years:integer": "How many years does the agreement last?",
    "return:yes/no": "Must confidential information be returned or destroyed?",
}
UNRELATED_FIELDS = {  # No contract of the set has these.
    "port": "Which port are the goods shipped from?",
    "auditor": "Who is the auditor?",
    "overtime:yes/no": "Is overtime paid?",
    "pets:yes/no": "Are pets allowed on the premises?",
    "billing:monthly|yearly": "How often is the subscription billed?",
}
ANSWER_TOKENS, AT_ONCE = 40, 8


class Run:
    def __init__(self, arguments: Any) -> None:
        self.given = arguments

    def questions(self, name: str, answerable: bool = True) -> list[Any]:
        return asked(name, self.given.data, not self.given.tuning, answerable)[:: self.given.every]

    @contextmanager
    def opened(self, name: str) -> Iterator[RagPipeline]:
        """A copy of the set's index, with no kept cells."""
        given = self.given
        opened(name, given.data, given.indexes).close()
        with tempfile.TemporaryDirectory() as folder:
            shutil.copytree(given.indexes / name, Path(folder, name), ignore=shutil.ignore_patterns(CELLS_FILE))
            with opened(name, given.data, Path(folder), model=given.model, ram=given.ram) as rag:
                rag.load()
                yield rag

    def tables(self) -> dict[str, int]:
        """Of a computed answer only the first line counts, and of a list only its first row."""
        right = {"questions": 0, "right": 0, "computed": 0, "computed_right": 0}
        with self.opened("tables") as rag:
            questions = [question for question, _ in self.questions("tables")]
            answers = rag.ask_many([each.text for each in questions], max_tokens=ANSWER_TOKENS)
        for question, answer in zip(questions, answers, strict=True):
            is_computed = answer.explanation.kind == "computed"
            is_right = contains_answer(scored_part(answer), question.answers)
            print(is_right, question.text[-100:], question.answers, repr(answer.text[:240]))
            for key, is_so in zip(right, (True, is_right, is_computed, is_computed and is_right), strict=True):
                right[key] += is_so
        return right

    def tables_as_text(self) -> dict[str, int]:
        """From the same context, with nothing computed."""
        with self.opened("tables") as rag:
            questions, generator = [question for question, _ in self.questions("tables")], rag.parts.running.generator
            prompts = (write_messages(INSTRUCTIONS, [], rag.explain(each.text), each.text) for each in questions)
            futures = [generator.submit(messages, Sampling(ANSWER_TOKENS), unheard) for messages in prompts]
            right = sum(contains_answer(f.result().text, q.answers) for f, q in zip(futures, questions, strict=True))
        return {"questions": len(questions), "right": right}

    def clause_rows(self, pairs: list[Any]) -> list[Any]:
        with self.opened("contracts") as rag, ThreadPoolExecutor(AT_ONCE) as pool:

            def row(pair: Any) -> Any:
                return rag.extract({"it:yes/no": pair[0].text.partition("; ")[2]}, where=pair[1]["source"])[0]

            return list(pool.map(row, pairs))

    def clauses(self) -> dict[str, int]:
        rows = self.clause_rows(pairs := self.questions("contracts"))
        held = (facts_in_context(q, each.sources["it"]) for (q, _), each in zip(pairs, rows, strict=True))
        return {"present": len(rows), "with_evidence": sum(held)}

    def absent(self) -> dict[str, Any]:
        """Clauses that other contracts have, beside a sample of those that are there; and fields that none has."""
        counts = {}
        for name, pairs in (
            ("absent", self.questions("contracts", False)),
            ("present", self.questions("contracts")[::7]),
        ):
            counts[name] = Counter(shown(each.values["it"]) or "null" for each in self.clause_rows(pairs))
        with self.opened("contracts") as rag:
            names = sorted(Path(each.source).name for each in rag.documents())[1 if self.given.tuning else 2 :: 24]
            values = [value for row in rag.extract(UNRELATED_FIELDS, where=names) for value in row.values.values()]
        print(values)
        return counts | {"unrelated": len(values), "unrelated_null_or_no": sum(not value for value in values)}

    def law(self) -> dict[str, Any]:
        with self.opened("contracts") as rag:
            names = sorted(Path(each.source).name for each in rag.documents())[1 if self.given.tuning else 2 :: 3][:30]
            rows = rag.extract({"law": FIELDS["law"]}, where=names[:: self.given.every])
        for row in rows:
            print(row.name, "|", row.values["law"], "|", repr(row.quotes["law"])[:240])
        return {"cells": len(rows), "null": sum(row.values["law"] is None for row in rows)}

    def sets(self) -> dict[str, Any]:
        counts = {}
        for name in ("manuals", "contracts", "conversations", "filings", "firm"):
            with self.opened(name) as rag:
                stage, questions = rag.parts.running, self.questions(name)
                contexts = [rag.explain(each.text, history=each.history) for each, _ in questions]
                steps, doubtful = Steps(stage, EVERYTHING, 0), [each.asked for each in contexts if each.may_be_a_set]
                futures = [stage.loop.submit(steps.fill(lambda _, text=text: set_form(text))) for text in doubtful]
                taken = [(text, about) for text, f in zip(doubtful, futures, strict=True) if (about := f.result())]
            print(*taken, sep="\n")
            counts[name] = {"questions": len(contexts), "put_to_the_model": len(doubtful), "taken": len(taken)}
        return counts

    def speed(self) -> dict[str, float]:
        """Seconds a cell. `ask` does every Nth document, and the peer gets the prompts and schemas of `extract`."""
        with self.opened("contracts") as rag:
            names = sorted(Path(each.source).name for each in rag.documents())[::4][: self.given.documents]
            rag.ask("Who signed it?", where=names[0], max_tokens=2)
            generator, sent = rag.parts.running.generator, []
            submit = generator.submit
            generator.submit = lambda *request: sent.append(request) or submit(*request)
            started = time.perf_counter()
            rag.extract(FIELDS, where=names)
            seconds, forms = {"extract": (time.perf_counter() - started) / len(sent)}, list(sent)
            calls = [(question, name) for name in names[:: self.given.every] for question in FIELDS.values()]
            started = time.perf_counter()
            for question, name in calls:
                rag.ask(question, where=name)
            seconds["ask"] = (time.perf_counter() - started) / len(calls)
        if self.given.peer:
            with closing(RemoteGenerator.connect(self.given.peer, None, "peer", 2048, is_named=False)) as peer:
                started = time.perf_counter()
                for future in [peer.submit(m, replace(s, cache_salt=""), unheard) for m, s, _ in forms]:
                    future.result()
                seconds["peer"] = (time.perf_counter() - started) / len(forms)
        return seconds | {"cells": len(forms), "calls": len(calls)}

    def beside(self) -> dict[str, float]:
        """Seconds to a question's first word. A name in front keeps each out of the prefix cache."""
        with self.opened("contracts") as rag:
            names = sorted(Path(each.source).name for each in rag.documents())[1::12][:6]

            def first_words(prefix: str) -> list[float]:
                history = [{"role": "system", "content": prefix}]
                answers = (rag.ask(FIELDS["law"], history=history, where=name, max_tokens=4) for name in names)
                return [answer.timings.first_token_s for answer in answers if not time.sleep(0.7)]

            def extract() -> None:
                with suppress(CancelledError):
                    rag.extract(FIELDS)

            first_words("Ann asks.")
            alone = first_words("Bob asks.")
            threading.Thread(target=extract).start()
            time.sleep(8)
            ratios = [busy / own for busy, own in zip(first_words("Eve asks."), alone, strict=True)]
        return {"alone_s": median(alone), "median_ratio": median(ratios), "worst_ratio": max(ratios)}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "parts", nargs="+", choices=["tables", "tables_as_text", "clauses", "law", "absent", "sets", "speed", "beside"]
    )
    parser.add_argument("--model", required=True)
    parser.add_argument("--label", help="the model's name in the results")
    parser.add_argument("--tuning", action="store_true", help="use the other halves, and save nothing")
    parser.add_argument("--every", type=int, default=1, metavar="N")
    parser.add_argument("--documents", type=int, default=24)
    parser.add_argument("--ram")
    parser.add_argument("--peer", metavar="URL")
    arguments = parser.parse_args()
    for part in arguments.parts:
        result = getattr(Run(arguments), part)()
        print(part, json.dumps(result), flush=True)
        if not arguments.tuning:
            name = ", ".join(filter(None, [arguments.label or arguments.model, part, arguments.ram]))
            save_results("computing", load_results("computing") | {name: result})


if __name__ == "__main__":
    main()
