"""Reads questions, in JSON Lines, a JSON array or one a line, and the judgements of a folder in BEIR's layout."""

import csv
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ragserve.config import QuestionSettings, validated
from ragserve.documents.cleaning import clean_text
from ragserve.documents.limits import UnreadableError
from ragserve.documents.text.plain import open_text
from ragserve.errors import UsageError
from ragserve.pipeline.request import read_history
from ragserve.records import Message, Where

_BETWEEN_RECORDS = re.compile(r"[\s,\[\]]*")
CORPUS = "corpus.jsonl"

_GRADE = re.compile(r"(-?\d{1,9})(?:[.,]0*)?")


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


def read_text(path: Path) -> str:
    """The file's text, whatever its encoding and line ends."""

    def refuse(doubt: str) -> None:
        raise UsageError(f"{path}: {doubt}")

    try:
        with open_text(path, warn=refuse) as file:
            return file.read()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or 'give a regular file'}") from error
    except UnreadableError as error:
        raise UsageError(f"{path} is not a text file; save it as UTF-8 text") from error


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """Each row that holds anything, with its line number. Cells may be separated by tabs, semicolons or commas."""
    lines = read_text(path).split("\n")
    separator = next((mark for mark in "\t;|" if 2 * sum(mark in line for line in lines) > sum(map(bool, lines))), ",")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}; save the file as CSV") from error
    return [(line, cells) for line, cells in rows if any(cells)]


@dataclass(frozen=True)
class Beir:
    """`document_ids` is in the corpus's order. `grades` holds each question's relevant documents, by their ids."""

    questions: list[Question]
    document_ids: list[str]
    grades: dict[str, dict[str, int]]


def read_beir(folder: Path) -> Beir:
    """Leaves out the questions with no relevant document: BEIR keeps those of its other splits in the same file."""
    qrels = next(filter(Path.is_file, (folder / "qrels.tsv", folder / "qrels" / "test.tsv")), None)
    if qrels is None or not (folder / CORPUS).is_file():
        raise UsageError(
            f"{folder} is not in BEIR's layout, which has {CORPUS}, queries.jsonl, and qrels.tsv or qrels/test.tsv; "
            "give such a folder, or a file of questions"
        )
    grades = _read_grades(qrels)
    questions = [question for question in read_questions(folder) if question.id in grades]
    if not questions:
        raise UsageError(f"{qrels} judges none of the questions; its first column must hold the _id of a query")
    document_ids = _read_ids(folder / CORPUS)
    if {document for relevant in grades.values() for document in relevant}.isdisjoint(document_ids):
        raise UsageError(f"{qrels} names none of the documents; its second column must hold an _id from {CORPUS}")
    return Beir(questions, document_ids, grades)


def _read_grades(path: Path) -> dict[str, dict[str, int]]:
    grades: dict[str, dict[str, int]] = {}
    for line, row in read_rows(path):
        *ids, last = filter(None, row)
        if len(ids) == 2 and (grade := _GRADE.fullmatch(last)):
            if int(grade[1]) > 0:
                grades.setdefault(ids[0], {})[ids[1]] = int(grade[1])
        elif grades or (ids and re.search(r"\d", "".join(row))):  # A title is one cell, and a header has no digit.
            raise UsageError(
                f"{path}, line {line}: write a query's id, a document's id and a whole number as grade, in that order"
            )
    return grades


def _read_ids(path: Path) -> list[str]:
    ids = []
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                if line.strip():
                    ids.append(str(json.loads(line)["_id"]))
            except (ValueError, KeyError, TypeError):
                raise UsageError(f'{path}, line {number}: write one UTF-8 JSON object a line, with an "_id"') from None
    return ids
