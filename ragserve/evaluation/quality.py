"""Scores a pipeline's retrieval, compression and answers against a data set."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, TypeVar

from ragserve.compression import whole
from ragserve.config import DEFAULT_EMBEDDER
from ragserve.context import NOTHING_FOUND
from ragserve.errors import UsageError
from ragserve.evaluation.metrics import contains_answer, ndcg
from ragserve.evaluation.questions import CORPUS, Beir, Question, read_beir, read_questions
from ragserve.pipeline.prompt import excerpts_of
from ragserve.records import Progress, SearchMode, Source, no_progress

if TYPE_CHECKING:
    from ragserve.pipeline import RagPipeline

_NDCG_DEPTH = 10
# A long document is several passages, so ten documents take more than ten of them.
_RANKED_PASSAGES = 40

T = TypeVar("T")
_Given = tuple[Question, Sequence[Source], str | None]
"""A question, what reached the model for it, and the reply if the model was not run."""


@dataclass(frozen=True)
class Quality:
    """Means over the questions. A figure is None where the data set or the run gives no way to compute it.

    `recall_at_k` is the share of relevant documents among the first `k` passages. `answer_in_context` and `accuracy`
    are the shares of questions with a right answer in what reached the model, and in what it wrote.
    `facts_in_context` is the share of questions with `facts` for which every one of them reached the model. `refused`
    is the share that were told that nothing was found, and `context_words` counts the kept text and its labels.
    """

    questions: int
    k: int
    ndcg_at_10: float | None = None
    recall_at_k: float | None = None
    answer_in_context: float | None = None
    accuracy: float | None = None
    prompt_tokens: float | None = None
    facts_in_context: float | None = None
    refused: float | None = None
    context_words: float | None = None


def evaluate(
    dataset: Path,
    open_pipeline: Callable[..., "RagPipeline"],
    *,
    limit: int | None = None,
    retrieval_only: bool = False,
    mode: SearchMode = "hybrid",
    progress: Progress = no_progress,
) -> Quality:
    """Scores the first `limit` questions of a BEIR folder, or of a file of questions against the user's index.

    With `retrieval_only` no generator is loaded, and the context is the one that `ask` uses.
    """
    if limit is not None and limit < 1:
        raise UsageError(f"the limit must be at least 1, not {limit}")
    if mode != "hybrid" and not retrieval_only:
        raise UsageError(f"answers always use hybrid search; add --retrieval-only to score {mode} search")
    beir = read_beir(dataset) if dataset.is_dir() else None
    questions = (beir.questions if beir else read_questions(dataset))[:limit]
    answerable = [question for question in questions if question.answers or question.facts]
    if not beir and not answerable:
        raise UsageError(f'{dataset} has no answers to score; write lines of {{"question": "...", "answers": ["..."]}}')
    with open_dataset(dataset, open_pipeline) if beir else open_pipeline() as rag:
        figures = _ranking(rag, beir, _counted("Searching", questions, progress), mode) if beir else {}
        if retrieval_only:
            given = [_context(rag, each, mode) for each in _counted("Choosing contexts", answerable, progress)]
            figures |= _of_contexts(given)
        else:
            figures |= _of_answers(rag, questions, progress)
        return Quality(len(questions), rag.settings.top_k, **figures)


@contextmanager
def open_dataset(folder: Path, open_pipeline: Callable[..., "RagPipeline"]) -> Iterator["RagPipeline"]:
    """A pipeline over a BEIR folder's corpus. Its index is kept in the user's cache, one for each embedder."""
    corpus = (folder / CORPUS).resolve()
    with open_pipeline() as rag:
        embedder = rag.settings.embedder or DEFAULT_EMBEDDER
    key = hashlib.sha256(os.fsencode(f"{corpus}\n{embedder}")).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    with open_pipeline(index=cache / "ragserve" / "datasets" / key, embedder=embedder) as rag:
        if skipped := rag.ingest(corpus).skipped:
            raise UsageError(f"cannot index {corpus}: {skipped[0].reason}")
        yield rag


def answer_in_context(question: Question, sources: Sequence[Source]) -> bool:
    """Whether a right answer stands in the label or the kept text of one of `sources`."""
    return any(contains_answer(part, question.answers) for part in _shown(sources))


def facts_in_context(question: Question, sources: Sequence[Source], reply: str | None = None) -> bool:
    """Whether the words of each fact do, or stand in a `reply` that was given without the model."""
    shown = "\n".join([*_shown(sources), reply or ""])
    return all(contains_answer(shown, [fact]) for fact in question.facts)


def context_words(sources: Sequence[Source]) -> int:
    """Of the labels and the kept text, without the bars between cells."""
    return sum(word != "|" for part in _shown(sources) for word in part.split())


def _shown(sources: Sequence[Source]) -> list[str]:
    """As the model reads them: a fact may run on from one passage into the next."""
    return [part for excerpt in excerpts_of(sources) for part in (excerpt.label, excerpt.text)]


def _ranking(rag: "RagPipeline", beir: Beir, questions: Iterable[Question], mode: SearchMode) -> dict[str, Any]:
    gains, recalls, k = [], [], rag.settings.top_k
    for question in questions:
        grades, sources = beir.grades[question.id], rag.search(question.text, mode=mode, top_k=max(k, _RANKED_PASSAGES))
        documents = [beir.document_ids[source.page - 1] for source in sources if source.page]  # A record's number.
        gains.append(ndcg(list(dict.fromkeys(documents)), grades, _NDCG_DEPTH))
        recalls.append(len(grades.keys() & documents[:k]) / len(grades))
    return {"ndcg_at_10": fmean(gains), "recall_at_k": fmean(recalls)}


def _context(rag: "RagPipeline", question: Question, mode: SearchMode) -> _Given:
    if mode == "hybrid":
        context = rag.explain(question.text, history=question.history, where=question.where)
        return question, context.sources, context.reply
    if rag.settings.keep not in ("auto", 1):
        raise UsageError(f"compression always follows hybrid search; set keep to 1 to score {mode} search")
    sources = rag.search(question.text, mode=mode, history=question.history, where=question.where)
    return question, list(map(whole, sources)), None


def _of_contexts(given: Sequence[_Given]) -> dict[str, Any]:
    return {
        "answer_in_context": _mean(answer_in_context(asked, sources) for asked, sources, _ in given if asked.answers),
        "facts_in_context": _mean(facts_in_context(*each) for each in given if each[0].facts),
        "refused": _mean(reply == NOTHING_FOUND for _, _, reply in given),
        "context_words": _mean(context_words(sources) for _, sources, _ in given),
    }


def _of_answers(rag: "RagPipeline", questions: Sequence[Question], progress: Progress) -> dict[str, Any]:
    futures = [rag.submit(question.text, history=question.history, where=question.where) for question in questions]
    pairs = list(zip(questions, (future.result() for future in _counted("Answering", futures, progress)), strict=True))
    return _of_contexts([(asked, got.sources, None if got.sources else got.text) for asked, got in pairs]) | {
        "accuracy": _mean(contains_answer(got.text, asked.answers) for asked, got in pairs if asked.answers),
        "prompt_tokens": _mean(got.usage.prompt_tokens for _, got in pairs),
    }


def _counted(task: str, items: Sequence[T], progress: Progress) -> Iterator[T]:
    for done, item in enumerate(items, 1):
        yield item
        progress(task, done, len(items))


def _mean(values: Iterable[float]) -> float | None:
    collected = list(values)
    return fmean(collected) if collected else None
