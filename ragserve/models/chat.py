"""Turns messages into a model's tokens. Whatever users wrote stays plain text. Any thread may call it."""

import json
import re
import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ragserve.errors import ModelError, UsageError, first_line, reading_model
from ragserve.models import thinking
from ragserve.models.vocabulary import Vocabulary
from ragserve.records import Message, ReasoningEffort

_OPENING_TOKENS = 32
_TRAINING_TAG = re.compile(r"({%-?\s*(?:end)?)generation(\s*-?%})")  # It marks the answers, and renders as they are.
_PLAIN_TEMPLATE = (
    "{% for m in messages %}{% if m.role != 'system' %}{{ m.role | capitalize }}: {% endif %}"
    "{{ m.content }}\n\n{% endfor %}Assistant:"
)


class ChatFormat:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.backend, self.end_tokens, self._vocabulary = vocabulary.tokenizer, vocabulary.end_tokens, vocabulary
        self._template = _compiled(vocabulary.template or _PLAIN_TEMPLATE)
        self.stop: tuple[str, ...] = vocabulary.stop if vocabulary.template else ("\nUser:",)
        added = self.backend.get_added_tokens_decoder()
        special = {number: token.content for number, token in added.items() if token.special}
        parts = (*thinking.PARTS, thinking.BODY, thinking.END)  # A reply needs these, which decoding would drop.
        self.thought_markers = {n: text for n, text in special.items() if any(own.startswith(text) for own in parts)}
        # Not every marker is flagged special: <think> and <tool_call> are plain added tokens.
        markers = {t.content: n for n, t in added.items() if len(t.content) > 1 and (t.special or t.content[0] in "<[")}
        self.markers = markers
        self._markers = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
        self._cut = f"\ue000{secrets.token_hex(8)}\ue000"

    def count_tokens(self, texts: Sequence[str]) -> list[int]:
        return [len(self._encode(self._as_plain(text))) for text in texts]

    def encode(self, messages: Sequence[Message], effort: ReasoningEffort = "none") -> list[int]:
        plain = [Message(message.role, self._as_plain(message.content)) for message in messages]
        try:
            text = self._render(plain, effort)
        except (UsageError, ModelError):
            text = ""
        # Some templates reject a system message or two turns of one role, and some drop the system message.
        if not text or any(m.role == "system" and m.content.strip() not in text for m in plain):
            text = self._render(alternating(plain), effort)
        tokens, first = self._encode(text), self._vocabulary.first_token
        return tokens if first is None or tokens[:1] == [first] else [first, *tokens]

    def prompt(self, messages: Sequence[Message], effort: ReasoningEffort) -> list[int]:
        """As `encode`, but reasoning that is asked for is begun, if the template would skip it with an empty thought.

        Left to itself, a model may write that empty thought anyway, as SmolLM3 does after a system message.
        """
        tokens = self.encode(messages, effort)
        if effort == "none" or self.opening(tokens) or thinking.SKIPPED.search(self._ending(tokens)):
            return tokens
        skipped = thinking.SKIPPED.search(self._ending(self.encode(messages)))
        return tokens + self._encode(f"{skipped[1]}\n") if skipped else tokens

    def opening(self, prompt: list[int]) -> str:
        """The marker with which the template has begun the model's reasoning, or nothing."""
        found = thinking.OPENED.search(self._ending(prompt))
        return found[0] if found else ""

    def knows(self, tag: str) -> bool:
        """Whether the model was made to write this tag, going by its tokens and its template."""
        return tag in self.markers or tag in (self._vocabulary.template or "")

    def _ending(self, prompt: list[int]) -> str:
        return str(self.backend.decode(prompt[-_OPENING_TOKENS:], skip_special_tokens=False))

    def _render(self, messages: Sequence[Message], effort: ReasoningEffort) -> str:
        turns = [{"role": message.role, "content": message.content} for message in messages]
        options: dict[str, object] = {"add_generation_prompt": True, "tools": None, "documents": None}
        options["enable_thinking"] = effort != "none"
        if effort != "none" or thinking.CHANNEL in (self._vocabulary.template or ""):  # Channels have no off.
            options["reasoning_effort"] = thinking.LEVELS[effort]
        try:
            return self._template.render(messages=turns, **options, **self._vocabulary.named_tokens)
        except UsageError:
            raise
        except Exception as error:  # A template is a program, and can raise anything.
            cause = f"{type(error).__name__}: {first_line(error)}"
            raise ModelError(f"the model's chat template fails ({cause}); choose another model") from error

    def _as_plain(self, text: str) -> str:
        """Marks a cut inside each marker. The two sides are tokenised apart, and so as ordinary text."""
        while self._markers.search(text):
            text = self._markers.sub(lambda marker: marker[0][0] + self._cut + marker[0][1:], text)
        return text

    def _encode(self, text: str) -> list[int]:
        return [
            token for part in text.split(self._cut) for token in self.backend.encode(part, add_special_tokens=False).ids
        ]


def _compiled(template: str) -> Template:
    """A template is code from the model's publisher, so it runs in a sandbox, with the helpers that they all assume."""

    def refuse(message: str) -> NoReturn:
        raise UsageError(f"the model's chat template refuses this conversation: {message}")

    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals |= {"raise_exception": refuse, "strftime_now": lambda pattern: datetime.now().strftime(pattern)}
    # Compiling folds constants, and so runs part of it.
    with reading_model("the model's chat template is broken", "choose another model"):
        return sandbox.from_string(_TRAINING_TAG.sub(r"\1with\2", template))


def alternating(messages: Sequence[Message]) -> list[Message]:
    """The same words as user and assistant turns alone, starting with the user's."""
    turns: list[Message] = []
    for message in messages:
        turn = Message("assistant" if message.role == "assistant" and turns else "user", message.content)
        if turns and turns[-1].role == turn.role:
            turn = Message(turn.role, f"{turns.pop().content}\n\n{turn.content}")
        turns.append(turn)
    return turns
