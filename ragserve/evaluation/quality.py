"""Scores a pipeline's retrieval, compression and answers against a data set."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from ragserve.compression import whole
from ragserve.config import DEFAULT_EMBEDDER
from ragserve.context import NOTHING_FOUND
from ragserve.errors import UsageError
from ragserve.evaluation.metrics import contains_answer, ndcg
from ragserve.evaluation.questions import CORPUS, Beir, Question, read_beir, read_questions
from ragserve.pipeline.prompt import excerpts_of
from ragserve.records import Answer, Progress, SearchMode, Source, no_progress

if TYPE_CHECKING:
    from ragserve.pipeline import RagPipeline

_NDCG_DEPTH = 10
# A long document is several passages, so ten documents take more than ten of them.
_RANKED_PASSAGES = 40
_SEARCH_BATCH = 64

_Given = tuple[Sequence[Source], str | None]
"""What reached the model for a question, and the reply if the model was not run."""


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
        scores = Quality(len(questions), rag.settings.top_k)
        if beir:
            rankings = _search(rag, questions, mode, max(scores.k, _RANKED_PASSAGES), progress)
            scores = _with_ranking(scores, beir, zip(questions, rankings, strict=True))
        if retrieval_only:
            return _with_contexts(scores, answerable, list(_contexts(rag, answerable, mode, progress)))
        return _with_answers(scores, questions, _answer(rag, questions, progress))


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


def _search(
    rag: "RagPipeline", questions: Sequence[Question], mode: SearchMode, top_k: int, progress: Progress
) -> Iterator[list[Source]]:
    for start in range(0, len(questions), _SEARCH_BATCH):
        texts = [question.text for question in questions[start : start + _SEARCH_BATCH]]
        found = rag.search_many(texts, mode=mode, top_k=top_k)
        progress("Searching", start + len(texts), len(questions))
        yield from found


def _contexts(
    rag: "RagPipeline", questions: Sequence[Question], mode: SearchMode, progress: Progress
) -> Iterator[_Given]:
    if mode == "hybrid":
        for done, question in enumerate(questions, 1):
            context = rag.explain(question.text, history=question.history, where=question.where)
            progress("Choosing contexts", done, len(questions))
            yield context.sources, context.reply
    elif rag.settings.keep in ("auto", 1):
        for sources in _search(rag, questions, mode, rag.settings.top_k, progress):
            yield list(map(whole, sources)), None
    else:
        raise UsageError(f"compression always follows hybrid search; set keep to 1 to score {mode} search")


def _answer(rag: "RagPipeline", questions: Sequence[Question], progress: Progress) -> list[Answer]:
    answers = []
    for future in [rag.submit(question.text, history=question.history, where=question.where) for question in questions]:
        answers.append(future.result())
        progress("Answering", len(answers), len(questions))
    return answers


def _with_ranking(scores: Quality, beir: Beir, rankings: Iterable[tuple[Question, list[Source]]]) -> Quality:
    gains, recalls = [], []
    for question, sources in rankings:
        grades = beir.grades[question.id]
        documents = [beir.document_ids[source.page - 1] for source in sources if source.page]  # A record's number.
        gains.append(ndcg(list(dict.fromkeys(documents)), grades, _NDCG_DEPTH))
        recalls.append(len(grades.keys() & documents[: scores.k]) / len(grades))
    return replace(scores, ndcg_at_10=fmean(gains), recall_at_k=fmean(recalls))


def _with_contexts(scores: Quality, questions: Sequence[Question], contexts: Sequence[_Given]) -> Quality:
    pairs = list(zip(questions, contexts, strict=True))
    return replace(
        scores,
        answer_in_context=_mean(answer_in_context(question, given[0]) for question, given in pairs if question.answers),
        facts_in_context=_mean(facts_in_context(question, *given) for question, given in pairs if question.facts),
        refused=_mean(reply == NOTHING_FOUND for _, reply in contexts),
        context_words=_mean(context_words(sources) for sources, _ in contexts),
    )


def _with_answers(scores: Quality, questions: Sequence[Question], answers: Sequence[Answer]) -> Quality:
    judged = [(question, answer) for question, answer in zip(questions, answers, strict=True) if question.answers]
    return replace(
        _with_contexts(scores, questions, [(a.sources, None if a.sources else a.text) for a in answers]),
        accuracy=_mean(contains_answer(answer.text, question.answers) for question, answer in judged),
        prompt_tokens=_mean(answer.usage.prompt_tokens for answer in answers),
    )


def _mean(values: Iterable[float]) -> float | None:
    collected = list(values)
    return fmean(collected) if collected else None
