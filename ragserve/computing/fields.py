"""What to read from each document, and the form in which the model gives one value from one document's passages."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints, model_validator
from pydantic import Field as Bounds

from ragserve.computing.forms import Form, Json, one_of, record
from ragserve.computing.values import Notation, in_digits
from ragserve.config import validated
from ragserve.errors import UsageError
from ragserve.index.words import content_stems, stems
from ragserve.records import CellValue, Message

FieldType = Literal["text", "integer", "number", "date", "yes/no", "choice"]
MOST_FIELDS = 32

_SPELLINGS = {"string": "text", "str": "text", "int": "integer", "float": "number"} | dict.fromkeys(
    ("bool", "boolean", "yesno", "yes-no", "yes_no"), "yes/no"
)
_SPEC = re.compile(r"(?P<name>[^:=]*)(?::(?P<type>[^=]*))?=(?P<question>.*)", re.DOTALL)
_INSTRUCTIONS = "You answer questions about a document."
# A small model will say this, where it would never put null in place of a string. Told to answer yes or no, it gives
# every document the same one. So change no word here without running the benchmark.
_UNSTATED = "not mentioned"
_IF_UNSTATED = f'If the document does not say, give "{_UNSTATED}".'
_WANTED = {
    "text": f"Give only the name or term, in a few words. {_IF_UNSTATED}",
    "integer": "Answer with a whole number. If the document does not say, give null.",
    "number": "Answer with a number. If the document does not say, give null.",
    "date": f"Answer with a date, as YYYY-MM-DD. {_IF_UNSTATED}",
    "yes/no": "Answer briefly.",
}
_SCHEMAS: dict[str, Json] = {
    "text": {"type": "string", "maxLength": 160},
    "integer": {"type": "integer", "minimum": -(10**15), "maximum": 10**15},
    "number": {"type": "number"},
    "date": {"anyOf": [{"type": "string", "format": "date"}, one_of(_UNSTATED)]},
    "yes/no": one_of("Yes", "No", _UNSTATED.capitalize()),
}
_REPLY_TOKENS = 256
_DAYS = {"day": 1, "week": 7, "month": 365 / 12, "year": 365}
_ASKED_UNIT = re.compile(rf"(?i)(?<!\d )\b({'|'.join(_DAYS)})s\b")  # "The fee for 12 months" is no length of time.
_STATED_UNIT = re.compile(rf"(?i)\W{{0,3}}(?:calendar )?({'|'.join(_DAYS)})s?\b")

Line = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]


class Field(BaseModel):
    """One column: a question that is put to each document."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Line
    question: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1000)]
    type: Annotated[FieldType, BeforeValidator(lambda given: _SPELLINGS.get(str(given), given))] = "text"
    choices: tuple[Line, ...] = Bounds(default=(), max_length=100, description="For the type choice")

    @model_validator(mode="after")
    def _has_its_choices(self) -> Self:
        if (self.type == "choice") != (len(self.choices) > 1):
            raise ValueError("the type choice needs two or more choices, and no other type takes any")
        return self

    @classmethod
    def parse(cls, spec: str) -> Self:
        """From `name=question`, `name:type=question` or `name:one|other=question`."""
        if not (found := _SPEC.fullmatch(spec)):
            raise UsageError(f"the field {spec[:80]!r} has no question; write it as 'years:integer=How many years?'")
        kind, given = (found["type"] or "text").strip(), {"name": found["name"], "question": found["question"]}
        if len(choices := re.split(r"[|,]", re.sub(r"^choice[:(\[](.*?)[)\]]?$", r"\1", kind))) > 1:
            return validated(cls, given | {"type": "choice", "choices": choices})
        return validated(cls, given | {"type": kind.lower()})

    @property
    def is_judged(self) -> bool:
        """A yes, a no or a choice may rest on several clauses, and none need spell it out."""
        return self.type in ("yes/no", "choice")

    def __str__(self) -> str:
        return f"{self.name}:{'|'.join(self.choices) or self.type}={self.question}"


Fields = Mapping[str, str] | Iterable[Field | str | Mapping[str, Any]]


def read_fields(given: Fields) -> list[Field]:
    specs = [f"{name}={question}" for name, question in given.items()] if isinstance(given, Mapping) else given
    fields = [
        each if isinstance(each, Field) else validated(Field, each) if isinstance(each, Mapping) else Field.parse(each)
        for each in ([specs] if isinstance(specs, str) else specs)
    ]
    if not 0 < len(fields) <= MOST_FIELDS or len({field.name for field in fields}) < len(fields):
        raise UsageError(f"give from 1 to {MOST_FIELDS} fields, each with a name of its own")
    return fields


@dataclass(frozen=True)
class Quote:
    """A sentence of the passage at `position`."""

    position: int
    text: str


def value_form(field: Field, passages: str, sentences: Sequence[Quote]) -> Form[tuple[CellValue, Quote | None]]:
    """`sentences` are those of the `passages`, the most relevant first. A value that none of them states is null."""

    def read(reply: Json | None) -> tuple[CellValue, Quote | None]:
        value = reply["answer"] if reply else None
        if value is None or (str(value).lower() == _UNSTATED and value not in field.choices):
            return None, None
        stated = [(*found, each) for each in sentences for found in _stated(field, value, each.text)]
        _, value, quote = max(stated, key=lambda each: each[0], default=(0, None, None))
        return value, quote

    wanted = _WANTED.get(field.type) or f"Answer with one of: {', '.join(field.choices)}. {_IF_UNSTATED}"
    given = _SCHEMAS.get(field.type) or one_of(*field.choices, _UNSTATED)
    schema = record({"answer": {"anyOf": [given, {"type": "null"}]}})
    asked = Message("user", f"Document:\n{passages}\n\nQuestion: {field.question}\n{wanted}")
    return Form([Message("system", _INSTRUCTIONS), asked], schema, read, _REPLY_TOKENS)


def _stated(field: Field, value: Any, sentence: str) -> Iterator[tuple[float, CellValue]]:
    """How surely the sentence states the value, if at all."""
    if field.type in ("integer", "number"):
        for sureness, number in _numbers(field.question, value, in_digits(sentence)):
            if field.type == "number" or number.is_integer():
                yield sureness, int(number) if number.is_integer() else number
    elif field.type == "date":
        notations = (Notation(is_day_first=False), Notation(is_day_first=True))
        text = f"{sentence} | {in_digits(sentence)}"  # "The fifth day of March"
        yield from ((1, date) for each in notations for _, date in each.dates_in(text) if date == value)
    elif field.type == "text":
        own = content_stems(value) - content_stems(field.question)  # A value that only echoes the question needs all.
        said, held = _roots(own or stems(value)), _roots(stems(sentence))
        if (share := len(said & held) / (len(said) or 1)) >= (0.5 if own else 1):
            yield share, value
    else:
        yield 1, value == "Yes" if field.type == "yes/no" else value


def _roots(words: Iterable[str]) -> frozenset[str]:
    """The starts of words, so that "the laws of China" states "Chinese law"."""
    return frozenset(word[:4] if word.isalpha() else word for word in words)


def _numbers(question: str, value: float, sentence: str) -> Iterator[tuple[float, float]]:
    """A length of time comes out in the unit that was asked for, whether or not the model converted it."""
    asked = _ASKED_UNIT.search(in_digits(question))
    for notation in (Notation(has_decimal_comma=False), Notation(has_decimal_comma=True)):
        for found, number in notation.numbers_in(sentence):
            if asked and (unit := _STATED_UNIT.match(sentence, found.end())):
                converted = round(number * _DAYS[unit[1].lower()] / _DAYS[asked[1].lower()], 2)
                if (asked[1].lower(), unit[1].lower()) == ("day", "month"):  # Three months are 90 days too.
                    converted = float(value if 30 * number <= value <= 31 * number else round(converted))
                yield from [(1, converted)] * (value in (number, converted))
            elif abs(value) == abs(number) and (not asked or asked[1].lower() in sentence.lower()):
                yield 0.5, float(value)
