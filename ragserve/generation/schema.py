"""JSON Schemas for replies: which can be enforced, holding a reply to one token by token, and checking it afterwards.

A model's reasoning before the reply stays free. Any thread may call it.
"""

import json
import re
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar

import jsonschema_rs
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ragserve.errors import GeneratorError, UsageError, first_line
from ragserve.models import thinking
from ragserve.records import JsonSchema

if TYPE_CHECKING:
    from ragserve.models.chat import ChatFormat

T = TypeVar("T")

ANY_OBJECT = {"type": "object"}
MOST_SCHEMA_CHARS = 100_000
# llguidance follows references on the stack, which 3,000 objects overflow, and its time grows as the keys squared.
_MOST_OBJECTS, _MOST_KEYS = 1000, 3000
_LEAST_STATES, _MOST_COUNTED_CHARS, _STATE_BYTES, _CHAR_BYTES = 2000, 16_000, 512, 64
_LENGTH = re.compile(r"'m..Length': (\d+)")
_SHOWN_CHARS = 300
TRIE_TOKEN_BYTES = 450
"""What `Grammars` holds for each token of the vocabulary, once a request has had a schema."""
# Fixed spacing is forced, and so costs no pass. Without the spaces that they are used to, models answer far worse.
_SPACING = {"whitespace_flexible": False, "key_separator": ": ", "item_separator": ", "}
_SPECIAL = b"\xff"  # llguidance's sign that no text matches a token.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies spell the other bytes, in their order, with the characters from 256 on.
_UNSPELL = {256 + at: byte for at, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)}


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


class Grammar:
    """Where one reply stands in its grammar. The generation thread owns it once its sequence is submitted."""

    def __init__(self, start: Callable[[], LLMatcher], end_tokens: frozenset[int]) -> None:
        self._start, self._end_tokens, self._matcher = start, end_tokens, start()
        self._tokens: list[int] = []

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def forced(self) -> list[int]:
        """The next tokens, as far as there is no choice."""
        return self._ask(LLMatcher.compute_ff_tokens)

    def allows(self, guesses: list[int]) -> bool:
        is_open = self._end_tokens.isdisjoint(guesses)
        return is_open and self._ask(lambda matcher: matcher.validate_tokens(guesses)) == len(guesses)

    def masks(self, guesses: list[int]) -> list[bytes]:
        """A bit for each token that may come next, and then for those that may follow each guess."""

        def compute(matcher: LLMatcher) -> list[bytes]:
            masks = [matcher.compute_bitmask()]
            for token in guesses:
                matcher.consume_token(token)
                masks.append(matcher.compute_bitmask())
            matcher.rollback(len(guesses))
            return masks

        return self._ask(compute)

    def advance(self, token: int) -> None:
        """Only this raises, so that a grammar which has failed ends its own request and not the pass."""
        if self._matcher.is_error() or not self._ask(lambda matcher: matcher.consume_token(token)):
            raise UsageError(f"the schema cannot be enforced ({first_line(self._matcher.get_error())}); simplify it")
        self._tokens.append(token)

    def _ask(self, question: Callable[[LLMatcher], T]) -> T:
        """A matcher keeps every state that it has tried, and fails at its limit. A new one needs only those taken."""
        has_failed, answer = self._matcher.is_error(), question(self._matcher)
        if has_failed or not self._matcher.is_error():
            return answer
        self._matcher = self._start()
        self._matcher.consume_tokens(self._tokens)
        return question(self._matcher)


class Grammars:
    """Makes grammars over one model's tokens, which it indexes at first need. Any thread may call it."""

    def __init__(self, chat: "ChatFormat") -> None:
        self._chat, self._lock = chat, threading.Lock()
        self._trie: LLTokenizer | None = None

    def start(self, schema: dict[str, Any], opened: str, may_reason: bool) -> Grammar:
        """`opened` is the prompt's opening of the reasoning, if it has one."""
        with self._lock:
            trie = self._trie = self._trie or _trie_of(self._chat)
        answer = json.dumps(schema | {"x-guidance": _SPACING})
        lark, limits = f"{self._start_rules(opened.strip(), may_reason)}\nanswer: %json {answer}", limits_for(schema)
        return Grammar(lambda: LLMatcher(trie, lark, log_level=0, limits=limits), self._chat.end_tokens)

    def _start_rules(self, opened: str, may_reason: bool) -> str:
        if opened == thinking.TURN:
            analysis, final = (self._literal(thinking.CHANNEL + own + thinking.BODY) for own in ("analysis", "final"))
            reasoning = f"({analysis} thought {self._literal(thinking.TURN)})?"
            return f"start: {reasoning} {final} answer\n{self._thought(thinking.END)}"
        known = (tag for tag in thinking.TAGS if may_reason and self._chat.knows(tag))
        if not (tag := opened or next(known, "")):
            return "start: answer"
        reasoning = r"thought /\n\n?/?" if opened else rf"({self._literal(tag)} thought /\n\n?/?)?"
        return f"start: {reasoning} answer\n{self._thought(thinking.TAGS[tag])}"

    def _thought(self, closing: str) -> str:
        """Free text cannot run past a marker's token, but must be told to stop at one that is spelt out."""
        return f"thought{'' if closing in self._chat.markers else '[lazy]'}: /(?s:.*)/ {self._literal(closing)}"

    def _literal(self, text: str) -> str:
        markers, parts = self._chat.markers, filter(None, re.split(r"(<[^<>]+>|\[[^]]+])", text))
        return " ".join(f"<[{markers[part]}]>" if part in markers else json.dumps(part) for part in parts)


def _trie_of(chat: "ChatFormat") -> LLTokenizer:
    """llguidance could read the tokenizer's JSON, but would then keep a second tokenizer, larger than the trie."""
    backend, added = chat.backend, chat.backend.get_added_tokens_decoder()
    is_byte_level = backend.decoder is not None and backend.decoder.decode(["aĠ"]) == "a "

    def spelling(token: int) -> bytes:
        piece = backend.id_to_token(token) or ""
        if not piece or piece in chat.markers or token in chat.end_tokens:
            return _SPECIAL + piece.encode()
        if is_byte_level:
            return piece.encode() if token in added else piece.translate(_UNSPELL).encode("latin-1", "replace")
        return bytes.fromhex(piece[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", piece) else piece.replace("▁", " ").encode()

    def encode(text: bytes) -> list[int]:
        """Tokenizers may add a space at the start, normalise, or find a marker. Forced text must come out exactly."""
        for lead in ("", "\n"):
            skipped = len(backend.encode(lead, add_special_tokens=False))
            tokens = backend.encode(lead + text.decode(), add_special_tokens=False).ids[skipped:]
            if b"".join(map(spelling, tokens)) == text:
                return tokens
        return [of_byte[byte] for byte in text if byte in of_byte]

    class Source(SimpleNamespace):
        __call__ = staticmethod(encode)

    spellings = [spelling(token) for token in range(backend.get_vocab_size() + 1)]  # The last is no token.
    of_byte = {own[0]: token for token, own in enumerate(spellings) if len(own) == 1}
    ends = sorted(token for token in chat.end_tokens if token < len(spellings)) or [len(spellings) - 1]
    source = Source(tokens=spellings, eos_token_id=ends[0], bos_token_id=None)
    trie = LLTokenizer(TokenizerWrapper(source), eos_token=ends, slices=LLTokenizer.json_slices())
    spellings.clear()
    return trie
