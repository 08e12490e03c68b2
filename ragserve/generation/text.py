"""Parts a reply into its reasoning and its answer as it comes, holding back whatever a later piece could change."""

from collections.abc import Iterable, Sequence

from ragserve.generation.protocol import OnText
from ragserve.models.chat import ChatFormat
from ragserve.models.thinking import BODY, END, PARTS

_CONTEXT_TOKENS = 4


class Reply:
    """Takes all that a model writes. The pieces given to each callback join to `text` and to `reasoning`.

    `opened` is the prompt's opening of the reasoning. Once the answer has begun, everything is answer. It holds no stop
    string and no leading space. A stop string in the reasoning ends nothing.
    """

    def __init__(self, opened: str, stop: Sequence[str], on_text: OnText, on_reasoning: OnText) -> None:
        self.text = self.reasoning = ""
        self.has_reasoned = self.is_answering = False
        self._stop, self._on_text, self._on_reasoning = stop, on_text, on_reasoning
        self._held, self._held_space, self._until = opened, "", ""

    def write(self, piece: str, final: bool = False) -> bool:
        """Returns whether a stop string has ended the answer. Unless it is `final`, half a marker is held back."""
        self._held = held = self._past_reasoning(self._held + piece, final)
        if not self.is_answering:
            return False
        stops = [at for stop in self._stop if (at := held.find(stop)) >= 0]
        end = min(stops, default=len(held) if final else _unfinished(held, self._stop))
        ready, self._held = held[:end], "" if stops else held[end:]
        if ready:
            self.text += ready
            self._on_text(ready)
        return bool(stops)

    def _past_reasoning(self, held: str, final: bool) -> str:
        """What is left once the markers and the reasoning are taken from the start."""
        while not self.is_answering:
            if not self._until:
                held = held.lstrip()
                if marker := next((marker for marker in PARTS if held.startswith(marker)), None):
                    held, self._until, self.has_reasoned = held[len(marker) :], PARTS[marker], True
                elif _unfinished(held, PARTS) == 0 and (not final or not held or held.startswith("<|")):
                    break
                else:
                    self.is_answering = True
            elif self._until not in held:
                settled = 0 if self._until == BODY else len(held) if final else _unfinished(held, [self._until])
                self._reason(held[:settled])
                return held[settled:]
            elif self._until == BODY:
                header, _, held = held.partition(BODY)
                self._until = END if "analysis" in header or "commentary" in header else ""
            else:
                thought, _, held = held.partition(self._until)
                self._reason(f"{thought}\n")
                self._until = ""
        return held

    def _reason(self, piece: str) -> None:
        held = self._held_space + piece if self.reasoning else piece.lstrip()
        ready = held.rstrip()
        self._held_space = held[len(ready) :]
        if ready:
            self.reasoning += ready
            self._on_reasoning(ready)


class TokenReply(Reply):
    """One that comes as tokens."""

    def __init__(
        self, chat: ChatFormat, opened: str, stop: Sequence[str], on_text: OnText, on_reasoning: OnText
    ) -> None:
        super().__init__(opened, stop, on_text, on_reasoning)
        self._decode, self._markers = chat.backend.decode, chat.thought_markers
        # Decoders treat a first token specially, so new tokens are decoded after a few that are already out.
        self._settled: list[int] = []
        self._unsettled: list[int] = []

    def push(self, token: int) -> bool:
        """Returns whether a stop string has ended the answer."""
        self._unsettled.append(token)
        piece = self._new_text() + ("" if self.is_answering else self._markers.get(token, ""))
        if not piece or piece.endswith("\ufffd"):  # Part of a character's bytes.
            return False
        self._settled, self._unsettled = self._settled[-_CONTEXT_TOKENS:] + self._unsettled, []
        return self.write(piece)

    def flush(self) -> None:
        self.write(self._new_text().rstrip("\ufffd"), final=True)

    def _new_text(self) -> str:
        return self._decode(self._settled + self._unsettled)[len(self._decode(self._settled)) :]


def _unfinished(text: str, markers: Iterable[str]) -> int:
    """Where the end of `text` may be the beginning of a marker, or else its length."""
    starts = (at for m in markers for at in range(max(len(text) - len(m) + 1, 0), len(text)) if m.startswith(text[at:]))
    return min(starts, default=len(text))
