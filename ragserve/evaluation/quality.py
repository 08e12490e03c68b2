"""Scores a pipeline's retrieval, compression and answers against a data set."""

import hashlib
import math
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from ragserve.compression import whole
from ragserve.config import DEFAULT_EMBEDDER
from ragserve.context import NOTHING_FOUND
from ragserve.errors import UsageError
from ragserve.evaluation.questions import CORPUS, Beir, Question, read_beir, read_questions
from ragserve.pipeline import RagPipeline
from ragserve.pipeline.prompt import excerpts_of
from ragserve.records import Answer, Progress, SearchMode, Source, no_progress

_NDCG_DEPTH = 10
# A long document is several passages, so ten documents take more than ten of them.
_RANKED_PASSAGES = 40

T = TypeVar("T")
_Given = tuple[Question, Sequence[Source], str | None]
"""A question, what reached the model for it, and the reply if the model was not run."""
_ARTICLES = {"a", "an", "the"}
_ACCENTS = re.compile("[\u0300-\u036f]")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, kana and Han, where each character stands alone.
_WORD = re.compile(rf"\d+(?:\.\d+)*|[{_UNSPACED}]|[^\W\d_{_UNSPACED}]+")


def evaluate(
    dataset: Path,
    open_pipeline: Callable[..., RagPipeline],
    *,
    limit: int | None = None,
    retrieval_only: bool = False,
    mode: SearchMode = "hybrid",
    progress: Progress = no_progress,
) -> dict[str, float | None]:
    """Scores the first `limit` questions of a BEIR folder, or of a file of questions against the user's index.

    With `retrieval_only` no generator is loaded, and the context is the one that `ask` uses.

    Each figure is a mean over the questions, or None where the data set or the run gives no way to compute it.
    `recall_at_k` is the share of relevant documents among the first `k` passages, and `refused` the share of questions
    that were told that nothing was found.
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
        ranked = [_ranked(rag, beir, each, mode) for each in _counted("Searching", questions, progress)] if beir else []
        answers: list[tuple[Question, Answer]] = []
        if retrieval_only:
            given = [_context(rag, each, mode) for each in _counted("Choosing contexts", answerable, progress)]
        else:
            futures = [(each, rag.submit(each.text, history=each.history, where=each.where)) for each in questions]
            answers = [(asked, future.result()) for asked, future in _counted("Answering", futures, progress)]
            given = [(asked, got.sources, None if got.sources else got.text) for asked, got in answers]
    return {
        "questions": len(questions),
        "k": rag.settings.top_k,
        "ndcg_at_10": mean(gain for gain, _ in ranked),
        "recall_at_k": mean(recall for _, recall in ranked),
        "answer_in_context": mean(answer_in_context(asked, sources) for asked, sources, _ in given if asked.answers),
        "accuracy": mean(contains_answer(got.text, asked.answers) for asked, got in answers if asked.answers),
        "prompt_tokens": mean(got.usage.prompt_tokens for _, got in answers),
        "facts_in_context": mean(facts_in_context(*each) for each in given if each[0].facts),
        "refused": mean(reply == NOTHING_FOUND for _, _, reply in given),
        "context_words": mean(context_words(sources) for _, sources, _ in given),
    }


@contextmanager
def open_dataset(folder: Path, open_pipeline: Callable[..., RagPipeline]) -> Iterator[RagPipeline]:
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


def _ranked(rag: RagPipeline, beir: Beir, question: Question, mode: SearchMode) -> tuple[float, float]:
    """The nDCG and the recall of one search."""
    grades, k = beir.grades[question.id], rag.settings.top_k
    sources = rag.search(question.text, mode=mode, top_k=max(k, _RANKED_PASSAGES))
    documents = [beir.document_ids[source.page - 1] for source in sources if source.page]  # A record's number.
    return ndcg(list(dict.fromkeys(documents)), grades, _NDCG_DEPTH), len(grades.keys() & documents[:k]) / len(grades)


def _context(rag: RagPipeline, question: Question, mode: SearchMode) -> _Given:
    if mode == "hybrid":
        context = rag.explain(question.text, history=question.history, where=question.where)
        return question, context.sources, context.reply
    if rag.settings.keep not in ("auto", 1):
        raise UsageError(f"compression always follows hybrid search; set keep to 1 to score {mode} search")
    sources = rag.search(question.text, mode=mode, history=question.history, where=question.where)
    return question, list(map(whole, sources)), None


def _counted(task: str, items: Sequence[T], progress: Progress) -> Iterator[T]:
    for done, item in enumerate(items, 1):
        yield item
        progress(task, done, len(items))


def contains_answer(text: str, answers: Iterable[str]) -> bool:
    """Whether `text` holds one of `answers` as whole words, whatever the case, accents, punctuation and articles."""
    words = _words(text)
    for wanted in filter(None, map(_words, answers)):
        ignored = set() if _ARTICLES.issuperset(wanted) else _ARTICLES  # "A" can be a whole answer.
        if _phrase(wanted, ignored) in _phrase(words, ignored):
            return True
    return False


def _words(text: str) -> list[str]:
    plain = _ACCENTS.sub("", unicodedata.normalize("NFKD", text)).casefold()
    return _WORD.findall(_THOUSANDS.sub("", unicodedata.normalize("NFC", plain)))


def _phrase(words: list[str], ignored: set[str]) -> str:
    return f" {' '.join(word for word in words if word not in ignored)} "


def ndcg(ranking: Sequence[str], grades: Mapping[str, int], depth: int) -> float:
    """Normalised discounted cumulative gain with linear gains, as trec_eval and BEIR compute it."""

    def discounted(gains: Sequence[int]) -> float:
        return sum(gain / math.log2(rank + 2) for rank, gain in enumerate(gains[:depth]))

    ideal = sorted(grades.values(), reverse=True)
    return discounted([grades.get(document, 0) for document in ranking]) / discounted(ideal)


def mean(values: Iterable[float]) -> float | None:
    collected = list(values)
    return fmean(collected) if collected else None
