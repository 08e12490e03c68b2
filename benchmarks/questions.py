"""What the default context holds and costs, when it warns, and when nothing is found. No generator is run.

    python -m benchmarks questions DATA --indexes FOLDER [--only PART ...] [--embedder NAME] [--scorer NAME] [--keep 1]

Each part reports on questions that were not used for tuning. Other models need a folder of indexes of their own.
"""

import json
from collections.abc import Callable
from functools import partial
from statistics import fmean
from typing import Any

from benchmarks.saved import load_results, save_results
from benchmarks.sets import OUTSIDE, Asked, argument_parser, asked, opened
from ragserve import RagPipeline
from ragserve.context import NOTHING_FOUND, Context
from ragserve.evaluation.quality import answer_in_context, context_words, facts_in_context, ndcg
from ragserve.evaluation.questions import Question, read_beir
from ragserve.pipeline.prompt import INSTRUCTIONS, write_messages

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
UNRELATED = {  # The documents, and whose questions they are asked.
    "firm": "nq-open",
    "manuals": "nq-open",
    "contracts": "scifact",
    "nq-open": "scifact",
    "scifact": "nq-open",
}
UNRELATED_QUESTIONS = 40
LANGUAGES = {"de-to-en": ("xquad-de", "xquad-en"), "zh-to-en": ("xquad-zh", "xquad-en")}
LANGUAGES |= {"de": ("xquad-de", "xquad-de"), "zh": ("xquad-zh", "xquad-zh")}

Result = dict[str, Any]


def summary(rag: RagPipeline, questions: Asked, is_enough: Callable[[Question, Context], bool]) -> Result:
    def prompt_tokens(question: Question, context: Context) -> int:
        return len(rag.parts.chat().encode(write_messages(INSTRUCTIONS, (), context, question.text)))

    def share_warned(words: str, among: list[Context]) -> list[int]:
        return [sum(words in " ".join(context.warnings) for context in among), len(among)]

    pairs = [(question, rag.explain(question.text, history=question.history)) for question, _ in questions]
    enough, lacking = ([c for question, c in pairs if is_enough(question, c) == wanted] for wanted in (True, False))
    return {
        "questions": len(pairs),
        "in_context": round(len(enough) / len(pairs), 3),
        "words": round(fmean(context_words(context.sources) for _, context in pairs)),
        "prompt_tokens": round(fmean(prompt_tokens(*pair) for pair in pairs)),
        "refused": sum(context.reply == NOTHING_FOUND for _, context in pairs),
        "called_weak_with_the_facts": share_warned("is weak", enough),
        "called_weak_without_them": share_warned("is weak", lacking),
        "told_of_an_absent_name_with_the_facts": share_warned("mentions", enough),
    }


def holds_the_facts(question: Question, context: Context) -> bool:
    if question.facts:
        return facts_in_context(question, context.sources, context.reply)
    return answer_in_context(question, context.sources)


def main() -> None:
    parts = [*OUTSIDE, "firm", "nq-open", "hotpotqa-100", *LANGUAGES, "unrelated", "unanswerable", "scifact"]
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--embedder")
    parser.add_argument("--scorer")
    parser.add_argument("--keep", type=float, help="1 gives five whole passages, as the races' peer gets")
    parser.add_argument("--tuning", action="store_true", help="ask the questions that are for tuning, and save nothing")
    arguments = parser.parse_args()
    settings = {name: value for name in ("embedder", "scorer", "keep") if (value := getattr(arguments, name))}
    data, reported = arguments.data, not arguments.tuning
    open_set = partial(opened, data=data, indexes=arguments.indexes, model=TOKENIZER, **settings)

    def refused(documents: str, other: str) -> list[int]:
        questions = asked(other, data, reported)[-UNRELATED_QUESTIONS:]
        with open_set(documents) as rag:
            return [sum(not rag.context(question.text) for question, _ in questions), len(questions)]

    def warned(name: str) -> list[int]:
        with open_set(name) as rag:
            contexts = [
                rag.explain(q.text, history=q.history) for q, _ in asked(name, data, reported, answerable=False)
            ]
        return [sum("is weak" in " ".join(context.warnings) for context in contexts), len(contexts)]

    def measure(part: str) -> Result:
        if part == "unanswerable":
            return {f"called weak in {name}": warned(name) for name in ("contracts", "conversations")}
        if part == "unrelated":
            return {
                f"{other} asked of {documents}": refused(documents, other) for documents, other in UNRELATED.items()
            }
        name, documents = LANGUAGES.get(part, (part, part))
        with open_set(documents) as rag:
            if part not in (*LANGUAGES, "scifact"):
                return summary(rag, asked(name, data, reported), holds_the_facts)
            beir = read_beir(data / name)
            ids = beir.document_ids  # A source's page is its record's number, in each language's corpus alike.
            if part in LANGUAGES:
                return summary(
                    rag,
                    asked(name, data, reported),
                    lambda question, context: any(ids[s.page - 1] in beir.grades[question.id] for s in context.sources),
                )
            found = rag.search_many([question.text for question in beir.questions], top_k=40)
            rankings = (list(dict.fromkeys(ids[source.page - 1] for source in sources)) for sources in found)
            gains = [ndcg(own, beir.grades[q.id], 10) for q, own in zip(beir.questions, rankings, strict=True)]
            return {"ndcg_at_10": round(fmean(gains), 4)}

    for part in arguments.only:
        result = measure(part)
        if reported:
            label = ", ".join([part, *(f"keep={v:g}" if name == "keep" else v for name, v in settings.items())])
            save_results("questions", load_results("questions") | {label: result})
        print(part, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
