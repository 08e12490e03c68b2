"""A short prompt whose reply is held to a JSON Schema, and what to make of that reply."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ragserve.records import Message

T = TypeVar("T")
Json = Mapping[str, Any]


@dataclass(frozen=True)
class Form(Generic[T]):
    """`read` is given the reply, or None if there is no whole one. It runs on the generator's thread: keep it quick."""

    messages: Sequence[Message]
    schema: Json
    read: Callable[[Json | None], T]
    max_tokens: int = 128


def known(value: T) -> Form[T]:
    """A form that needs no model."""
    return Form((), {}, lambda reply: value)


def record(properties: Json) -> Json:
    """The schema of an object that has just these properties, in this order."""
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def one_of(*choices: str | None) -> Json:
    return {"enum": [*dict.fromkeys(choices)]}


def by_example(instructions: str, examples: Sequence[tuple[str, Json]], asked: str) -> list[Message]:
    """All but the last message are the same each time, and so come from the prefix cache."""
    messages = [Message("system", instructions)]
    for question, reply in examples:
        messages += [Message("user", question), Message("assistant", json.dumps(reply))]
    return [*messages, Message("user", asked)]
