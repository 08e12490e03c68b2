"""Parts what a model writes into its reasoning and its answer, as the text comes.

Reasoning stands before the answer, either between two tags or, as gpt-oss writes it, in messages whose headers name a
channel: `<|channel|>analysis<|message|>...<|end|><|start|>assistant<|channel|>final<|message|>...`.
"""

import re
from collections.abc import Iterable

TAGS = {
    "<think>": "</think>",
    "<|channel>thought": "<channel|>",  # Gemma 4
    "[THINK]": "[/THINK]",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
LEVELS = {"none": "low", "minimal": "low", "low": "low", "medium": "medium", "high": "high", "xhigh": "high"}
"""The nearest effort that templates know."""
CHANNEL = "<|channel|>"
_TURN, _BODY, _END = "<|start|>", "<|message|>", "<|end|>"
TURN, FINAL = f"{_TURN}assistant", f"{CHANNEL}final{_BODY}"
ANALYSIS = f"{CHANNEL}analysis{_BODY}", _END, TURN
"""What begins a message of reasoning, ends it, and begins the next."""
_ASIDE = re.compile(r"analysis|commentary")
# Each marker that may precede the answer, and what ends the part that it begins. A stray closing tag begins none.
_ENDS = {**TAGS, _TURN: _BODY, CHANNEL: _BODY, **dict.fromkeys(TAGS.values(), "")}
_OPENED = re.compile(rf"(?:{'|'.join(map(re.escape, [*TAGS, TURN]))})\s*\Z")
_SKIPPED = re.compile(rf"({'|'.join(map(re.escape, TAGS))})\s*(?:{'|'.join(map(re.escape, TAGS.values()))})\s*\Z")


def is_marker(token: str) -> bool:
    """Whether `ThoughtSplitter` must see this token, although decoding would drop it as special."""
    return token in (_BODY, _END) or any(marker.startswith(token) for marker in _ENDS)


def opening(prompt: str) -> str:
    """The marker with which a template has begun the model's reasoning, or nothing."""
    found = _OPENED.search(prompt)
    return found[0] if found else ""


def skipped(prompt: str) -> str:
    """The tag of the empty thought with which a template has switched reasoning off, or nothing."""
    found = _SKIPPED.search(prompt)
    return found[1] if found else ""


def unfinished(text: str, markers: Iterable[str]) -> int:
    """Where the end of `text` may be the beginning of a marker, or else its length."""
    starts = (at for m in markers for at in range(max(len(text) - len(m) + 1, 0), len(text)) if m.startswith(text[at:]))
    return min(starts, default=len(text))


class ThoughtSplitter:
    """`opened` is the prompt's `opening`. Once the answer has begun, everything is answer."""

    def __init__(self, opened: str = "") -> None:
        self.has_reasoned = self.is_answering = False
        self._held = opened
        self._until = ""

    def feed(self, piece: str, final: bool = False) -> tuple[str, str]:
        """The reasoning and the answer that this piece settles. Unless it is `final`, half a marker is held back."""
        held, reasoning = self._held + piece, ""
        while not self.is_answering:
            if not self._until:
                held = held.lstrip()
                if marker := next((marker for marker in _ENDS if held.startswith(marker)), None):
                    held, self._until, self.has_reasoned = held[len(marker) :], _ENDS[marker], True
                elif unfinished(held, _ENDS) == 0 and (not final or not held or held.startswith("<|")):
                    break
                else:
                    self.is_answering = True
            elif self._until not in held:
                settled = 0 if self._until == _BODY else len(held) if final else unfinished(held, [self._until])
                held, reasoning = held[settled:], reasoning + held[:settled]
                break
            else:
                part, _, held = held.partition(self._until)
                if self._until == _BODY:
                    self._until = _END if _ASIDE.search(part) else ""
                else:
                    reasoning, self._until = f"{reasoning}{part}\n", ""
        self._held = "" if self.is_answering else held
        return reasoning, held if self.is_answering else ""
