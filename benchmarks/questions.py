"""What the default context holds under a backlog, what it costs in tokens, and when nothing is found.

    python -m benchmarks questions DATA --indexes FOLDER [--only PART ...]

No generator is run. Each part reports on questions that were not used for tuning, unless its name says so.
"""

import json
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.compression import MODEL, argument_parser, indexed
from benchmarks.saved import load_results, save_results
from harness.store import DEFAULT_BYTES
from ragserve import RagPipeline
from ragserve.config import DEFAULT_EMBEDDER, MULTILINGUAL_EMBEDDER
from ragserve.documents import Passage
from ragserve.evaluation import Question, answer_in_context, facts_in_context, read_questions
from ragserve.evaluation.beir import CORPUS, read_beir
from ragserve.evaluation.metrics import ndcg
from ragserve.pipeline.context import Context
from ragserve.pipeline.prompt import instructions_for, write_messages
from ragserve.records import no_progress
from ragserve.retrieval import database
from ragserve.retrieval.folder import DEFAULT_LAYOUT
from ragserve.retrieval.partitions import PartitionFiles
from ragserve.retrieval.writer import Document, Writer

FIRM = Path(__file__).parent / "firm"
TUNED, REPORTED = slice(0, None, 2), slice(1, None, 2)
# nq-open is tuned on questions 500 to 799.
UNTUNED = {"nq-open": slice(300), "scifact": REPORTED}
UNRELATED_QUESTIONS = {10: 30, 100: 30, 1000: 100}  # By the documents in the index, for each of the two sets.
LANGUAGE_QUESTIONS = {"xquad-de": slice(0, None, 4), "xquad-zh": slice(0, None, 4), "hotpotqa-100": slice(None)}

Result = dict[str, Any]


def summary(rag: RagPipeline, questions: Sequence[Question], **settings: Any) -> Result:
    def prompt_tokens(question: Question, context: Context) -> int:
        messages = write_messages(instructions_for(context.explanation.kind), (), context.sources, question.text)
        return len(rag.parts.chat().encode(messages)) if context.sources else 0

    def is_enough(question: Question, context: Context) -> bool:
        if question.facts:
            return facts_in_context(question, context.sources, context.reply)
        return answer_in_context(question, context.sources)

    pairs = [(question, rag.explain(question.text, history=question.history, **settings)) for question in questions]
    return {
        "questions": len(pairs),
        "in_context": sum(is_enough(*pair) for pair in pairs),
        "prompt_tokens": round(fmean(prompt_tokens(*pair) for pair in pairs), 1),
        "refused": sum(not context.sources and context.explanation.kind != "documents" for _, context in pairs),
        "warned_of_weak_evidence": sum("is weak" in " ".join(context.warnings) for _, context in pairs),
    }


def firm(data: Path, indexes: Path) -> Result:
    questions = read_questions(FIRM / "questions.jsonl")
    with RagPipeline(index=indexes / "firm", model=MODEL) as rag:
        rag.ingest(FIRM / "drive")
        return {
            "default": summary(rag, questions[REPORTED]),
            "five_whole_passages": summary(rag, questions[REPORTED], top_k=5, keep=1),
            "default_on_the_tuned_half": summary(rag, questions[TUNED]),
        }


def nq_open(data: Path, indexes: Path) -> Result:
    with RagPipeline(index=indexed(data / "nq-open", indexes), model=MODEL) as rag:
        return {"default": summary(rag, read_questions(data / "nq-open")[UNTUNED["nq-open"]])}


def hotpotqa(data: Path, indexes: Path) -> Result:
    questions = read_questions(data / "hotpotqa-100")
    with RagPipeline(index=indexed(data / "hotpotqa-100", indexes), model=MODEL) as rag:
        return {
            f"{name}{half}": summary(rag, questions[part], **settings)
            for name, settings in (("default", {}), ("five_whole_passages", {"top_k": 5, "keep": 1}))
            for half, part in (("", REPORTED), ("_on_the_tuned_half", TUNED))
        }


def copy_records(index: Path, folder: Path, pages: set[int]) -> None:
    """Makes an index of some of another's records, with the vectors that they already have."""
    query = """SELECT page, title, text, vector FROM occurrences JOIN passages ON passages.id = occurrences.passage
               JOIN vectors ON vectors.passage = passages.id ORDER BY position"""
    with database.reading(index) as db:
        rows = [row for row in db.execute(query) if row[0] in pages]
    stored = {f"{title}\n{text}" if title else text: vector for _, title, text, vector in rows}
    database.create(folder)
    with database.writing(folder, DEFAULT_BYTES, no_progress) as db:
        embed = lambda texts: database.unpack([stored[text] for text in texts])  # noqa: E731
        writer = Writer(db, PartitionFiles(folder), DEFAULT_LAYOUT, embed, no_progress)
        passages = [Passage(text, title, page) for page, title, text, _ in rows]
        writer.put(passages, partial(Document, f"/{CORPUS}", b"", 0, name=CORPUS))


def refusals(data: Path, indexes: Path) -> Result:
    """Indexes of each set's first documents are asked the questions that they answer, and the other set's."""
    sets = {name: read_beir(data / name) for name in UNTUNED}
    results = {}
    for name, other in (("nq-open", "scifact"), ("scifact", "nq-open")):
        beir, own = sets[name], sets[name].questions[UNTUNED[name]]
        ordered = list(dict.fromkeys([*(each for q in own for each in beir.grades[q.id]), *beir.document_ids]))
        for size, count in UNRELATED_QUESTIONS.items():
            held = set(ordered[:size])
            asked = {
                "answerable": [question for question in own if held.issuperset(beir.grades[question.id])],
                "unrelated": sets[other].questions[UNTUNED[other]][-count:],
            }
            with tempfile.TemporaryDirectory() as folder:
                pages = {page for page, each in enumerate(beir.document_ids, 1) if each in held}
                copy_records(indexed(data / name, indexes), Path(folder), pages)
                with RagPipeline(index=folder, model=MODEL) as rag:
                    results[f"{size} of {name}"] = {
                        kind: {"questions": len(each), "refused": sum(not rag.context(q.text) for q in each)}
                        for kind, each in asked.items()
                    }
    return results


def ranking(rag: RagPipeline, dataset: Path, part: slice) -> float:
    beir = read_beir(dataset)
    questions, gains = beir.questions[part], []
    for question, sources in zip(questions, rag.search_many([q.text for q in questions], top_k=40), strict=True):
        documents = dict.fromkeys(beir.document_ids[source.page - 1] for source in sources)
        gains.append(ndcg(list(documents), beir.grades[question.id], 10))
    return round(fmean(gains), 4)


def scifact(data: Path, indexes: Path) -> Result:
    with RagPipeline(index=indexed(data / "scifact", indexes)) as rag:
        return {"ndcg_at_10": ranking(rag, data / "scifact", slice(None))}


def languages(data: Path, indexes: Path) -> Result:
    """What a multilingual embedder gains in other languages, and loses in English."""
    results = {}
    for name, part in LANGUAGE_QUESTIONS.items():
        for label, embedder in (("default", DEFAULT_EMBEDDER), ("multilingual", MULTILINGUAL_EMBEDDER)):
            with RagPipeline(index=indexes / f"{name}-{label}", embedder=embedder, model=MODEL) as rag:
                warnings = rag.ingest(data / name / CORPUS).warnings
                result = {"ndcg_at_10": ranking(rag, data / name, part), "ingest_warnings": len(warnings)}
                if label == "multilingual" and name.startswith("xquad"):
                    result["context"] = summary(rag, read_questions(data / name)[::16])
                results[f"{name}, {label}"] = result
    return results


PARTS: dict[str, Callable[[Path, Path], Result]] = {
    part.__name__: part for part in (firm, nq_open, hotpotqa, refusals, scifact, languages)
}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    for name in arguments.only:
        result = PARTS[name](arguments.data, arguments.indexes)
        save_results("questions", load_results("questions") | {name: result})
        print(name, json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
