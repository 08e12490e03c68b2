"""Turns a reply's tokens into text as they come, holding back whatever a later token could change."""

from collections.abc import Sequence

from ragserve.generation.protocol import OnText
from ragserve.models.chat import ChatFormat
from ragserve.models.thinking import ThoughtSplitter, unfinished

_CONTEXT_TOKENS = 4


class ReplyText:
    """Takes all that a model writes. The pieces given to each callback join to `text` and to `reasoning`.

    The text holds no stop string and no leading space. A stop string in the reasoning ends nothing.
    """

    def __init__(self, opened: str, stop: Sequence[str], on_text: OnText, on_reasoning: OnText) -> None:
        self.text = self.reasoning = ""
        self.thoughts = ThoughtSplitter(opened)
        self._stop, self._on_text, self._on_reasoning = stop, on_text, on_reasoning
        self._held_text = self._held_space = ""

    def write(self, piece: str, final: bool = False) -> bool:
        """Returns whether a stop string has ended the answer."""
        reasoning, answer = self.thoughts.feed(piece, final)
        self.reason(reasoning)
        held = self._held_text + answer
        stops = [at for stop in self._stop if (at := held.find(stop)) >= 0]
        end = min(stops, default=len(held) if final else unfinished(held, self._stop))
        ready, self._held_text = held[:end], "" if stops else held[end:]
        if ready:
            self.text += ready
            self._on_text(ready)
        return bool(stops)

    def reason(self, piece: str) -> None:
        """Takes text that is known to be reasoning."""
        held = self._held_space + piece if self.reasoning else piece.lstrip()
        ready = held.rstrip()
        self._held_space = held[len(ready) :]
        if ready:
            self.reasoning += ready
            self._on_reasoning(ready)


class TextStream:
    def __init__(self, chat: ChatFormat, reply: ReplyText) -> None:
        self._decode, self._markers, self._reply = chat.backend.decode, chat.thought_markers, reply
        # Decoders treat a first token specially, so new tokens are decoded after a few that are already out.
        self._settled: list[int] = []
        self._unsettled: list[int] = []

    def push(self, token: int) -> bool:
        """Returns whether a stop string has ended the answer."""
        self._unsettled.append(token)
        piece = self._new_text()
        if token in self._markers and not self._reply.thoughts.is_answering:
            piece += self._markers[token]
        if not piece or piece.endswith("\ufffd"):  # Part of a character's bytes.
            return False
        self._settled, self._unsettled = self._settled[-_CONTEXT_TOKENS:] + self._unsettled, []
        return self._reply.write(piece)

    def flush(self) -> None:
        piece, self._unsettled = self._new_text().rstrip("\ufffd"), []
        self._reply.write(piece, final=True)

    def _new_text(self) -> str:
        return self._decode(self._settled + self._unsettled)[len(self._decode(self._settled)) :]
