"""Reads a file of questions: JSON Lines, a JSON array, or one question a line."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ragserve.config import QuestionSettings, validated
from ragserve.documents import clean_text
from ragserve.errors import UsageError
from ragserve.evaluation.textfile import read_text
from ragserve.pipeline.request import read_history
from ragserve.records import Message, Where

_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")


@dataclass(frozen=True)
class Question:
    """Any one of `answers` is right. `id` is the key of its relevance judgements, where there are any.

    All of `facts` must reach the model. `history` holds the turns before a follow-up.
    """

    text: str
    answers: tuple[str, ...] = ()
    id: str = ""
    facts: tuple[str, ...] = ()
    history: tuple[Message, ...] = ()
    where: Where = None


def read_questions(path: Path) -> list[Question]:
    """The questions in a file, or in a BEIR folder's `queries.jsonl`."""
    if path.is_dir():
        path /= "queries.jsonl"
    text = read_text(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r"\s*(\[\s*)?\{", text):
        latest: dict[object, Question] = {}  # In the log of questions, a rating replaces an earlier one of its answer.
        for number, (line, record) in enumerate(_records(text, path)):
            question = _question(record, f"{path}, line {line}")
            latest[question.id if question.id and "rating" in record else number] = question
        questions = list(latest.values())
    else:
        questions = [Question(clean_text(line).strip()) for line in text.split("\n") if line.strip()]
    if not questions:
        raise UsageError(f"{path} holds no questions; write one a line")
    return questions


def _records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each top-level JSON value with its line number, whether or not they are wrapped in an array."""
    decoder, line, start, end = json.JSONDecoder(), 1, 0, 0
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, line {line} is not valid JSON ({error}); write one object a line") from error
        yield line, record


def _question(record: Any, place: str) -> Question:
    fields = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    text = record if isinstance(record, str) else _first(fields, "question", "query", "text")
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f'{place} has no question; write it as {{"question": "...", "answers": ["..."]}}')
    answers = _strings(_first(fields, "answers", "answer"), f'{place}: "answers"')
    facts = _strings(fields.get("facts"), f'{place}: "facts"')
    turns = fields.get("history") or []
    try:
        history = tuple(read_history(turns if isinstance(turns, list) else [turns]))
        where = validated(QuestionSettings, {"where": fields.get("where")}).where
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
    key = _first(fields, "_id", "id")
    return Question(clean_text(text).strip(), answers, "" if key is None else str(key), facts, history, where)


def _strings(given: Any, place: str) -> tuple[str, ...]:
    values = [value for value in (given if isinstance(given, list) else [given]) if value not in (None, "")]
    if any(isinstance(value, dict | list) for value in values):
        raise UsageError(f"{place} must be a string or a list of strings")
    return tuple(map(str, values))


def _first(fields: dict[str, Any], *names: str) -> Any:
    return next((fields[name] for name in names if fields.get(name) is not None), None)
