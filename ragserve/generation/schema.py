"""JSON Schemas for replies: which can be enforced, and whether a reply keeps to one. Any thread may call it."""

import json
import re
from typing import Any

import jsonschema_rs
from llguidance import LLMatcher, LLParserLimits

from ragserve.errors import GeneratorError, UsageError, first_line
from ragserve.records import JsonSchema

ANY_OBJECT = {"type": "object"}
MOST_SCHEMA_CHARS = 100_000
# llguidance follows references on the stack, which 3,000 objects overflow, and its time grows as the keys squared.
_MOST_OBJECTS, _MOST_KEYS = 1000, 3000
_LEAST_STATES, _MOST_COUNTED_CHARS, _STATE_BYTES, _CHAR_BYTES = 2000, 16_000, 512, 64
_LENGTH = re.compile(r"'m..Length': (\d+)")
_SHOWN_CHARS = 300


def read_schema(schema: JsonSchema) -> dict[str, Any]:
    """A copy of the schema. One that cannot be enforced is refused, with the part that is the cause."""
    try:
        text = schema if isinstance(schema, str) else json.dumps(schema, separators=(",", ":"), ensure_ascii=False)
        if len(text) > MOST_SCHEMA_CHARS:
            raise UsageError(f"the schema has {len(text):,} characters; shorten it to {MOST_SCHEMA_CHARS:,}")
        objects: list[dict[str, Any]] = []
        json.loads(text, object_hook=objects.append)
        if len(objects) > _MOST_OBJECTS or sum(map(len, objects)) > _MOST_KEYS:
            raise UsageError(
                f"the schema is too large; shorten it to {_MOST_OBJECTS:,} objects and {_MOST_KEYS:,} keys"
            )
        read = json.loads(text)
        if not isinstance(read, dict):
            raise UsageError('the schema must be a JSON object, such as {"type": "object", "properties": {...}}')
        read.pop("x-guidance", None)  # These options could make the grammar admit what the schema does not.
        if cause := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(read), limits=limits_for(read)):
            cause = " ".join(cause.partition(". Enable ")[0].split())[:_SHOWN_CHARS]
            raise UsageError(f"the schema cannot be enforced ({cause}); change that part, or leave it out")
        _validator(read)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"the schema is not valid JSON Schema ({_described(error)}); correct it") from error
    return read


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """For a class or a function, whose fields are all listed: a small model would otherwise go on adding keys."""
    definitions = schema.get("$defs")
    for part in (schema, *(definitions.values() if isinstance(definitions, dict) else ())):
        if (
            isinstance(part, dict)
            and "properties" in part
            and part.keys().isdisjoint({"allOf", "anyOf", "oneOf", "$ref"})
        ):
            part.setdefault("additionalProperties", False)
    return schema


def check_reply(text: str, schema: dict[str, Any]) -> None:
    """Another server may ignore a schema, and a grammar cannot hold every rule, such as that keys differ."""
    try:
        if not _validator(schema).is_valid(value := json.loads(text)):
            # Naming a fault goes over a shared part once for each way to it, and those can double with every level.
            _validator(schema, {"$ref": _Unchecked}).validate(value)
            raise ValueError("in a part that it describes by $ref")
    except (ValueError, RecursionError) as error:
        raise GeneratorError(
            f"the model's reply does not fit the schema ({_described(error)}); ask again, or simplify the schema. "
            "With generator_url, that server must support response_format"
        ) from error


def limits_for(schema: dict[str, Any]) -> LLParserLimits:
    """A matcher's memory is mostly its states. A string of bounded length takes one for each character."""
    counted_chars = min(max(map(int, _LENGTH.findall(text := str(schema))), default=0), _MOST_COUNTED_CHARS)
    return LLParserLimits(max_lexer_states=_LEAST_STATES + len(text) // 8 + counted_chars, verbose_errors=False)


def grammar_bytes(schema: dict[str, Any]) -> int:
    """What a request holds for its schema until its reply ends."""
    return limits_for(schema).max_lexer_states * _STATE_BYTES + len(str(schema)) * _CHAR_BYTES


class _Unchecked:
    """A keyword that every value satisfies."""

    def __init__(self, *place: object) -> None: ...

    def validate(self, instance: object) -> None: ...


def _validator(schema: dict[str, Any], keywords: dict[str, Any] | None = None) -> jsonschema_rs.Validator:
    """It fetches nothing that the schema refers to, and matches patterns in linear time."""
    return jsonschema_rs.validator_for(
        schema, keywords=keywords, offline=True, validate_formats=False, pattern_options=jsonschema_rs.RegexOptions()
    )


def _described(error: Exception) -> str:
    path = "/".join(map(str, getattr(error, "instance_path", ())))
    return (f"at {path}: " if path else "") + first_line(error)[:_SHOWN_CHARS]
