"""Cuts text into pieces that an embedder reads whole, at the most natural break in reach."""

import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ragserve.errors import UsageError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_MIN_TOKENS = 16
# WordPiece reads a word of any length as one unknown token, so characters need a cap of their own.
_MAX_CHARS_PER_TOKEN = 10
_NOT_A_LIST_NUMBER = r"(?<!\n\d)(?<!\n\d\d)"
_SENTENCE_END = r"(?<!\b[A-Z])(?<!\b(?:Mr|Ms|Dr|St|No|vs|al))(?<!\b(?:Mrs|Fig))[.!?…؟।][\"'”’»)\]]*\s+(?![a-z\s])"
_BREAKS = [  # Best first. A line that ends no sentence may just be wrapped.
    re.compile(pattern)
    for pattern in (
        r"\n\n",
        _NOT_A_LIST_NUMBER + _SENTENCE_END + r"|[。！？][”」』）]*",
        r"\n",
        r"[;:,]\s|[，；：、]",
        r"\s",
        r"\W",
    )
]
_TRAILING_SPACE = re.compile(r"(?<![ \t])[ \t]++(?=\n)")
_BLANK_LINES = re.compile(r"\n{3,}")


class Splitter:
    """Keeps `title + "\\n" + text` within `max_tokens`, the tokenizer's special tokens included."""

    def __init__(self, tokenizer: "Tokenizer", max_tokens: int) -> None:
        if max_tokens < _MIN_TOKENS:
            raise UsageError(f"passages of {max_tokens} tokens are too short; use an embedder that reads more")
        self.max_tokens = max_tokens
        self._max_chars = max_tokens * _MAX_CHARS_PER_TOKEN
        self._tokenizer = tokenizer
        if tokenizer.truncation or tokenizer.padding:  # Either would falsify every count.
            self._tokenizer = type(tokenizer).from_str(tokenizer.to_str())
            self._tokenizer.no_truncation()
            self._tokenizer.no_padding()

    def count(self, text: str) -> int:
        """Tokens in `text`, or more than any passage holds if it has too many characters."""
        if len(text) > self._max_chars:
            return self.max_tokens + 1
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def fits(self, title: str, text: str) -> bool:
        return len(text) <= self._max_chars and len(self._tokenizer.encode(f"{title}\n{text}")) <= self.max_tokens

    def room(self, title: str) -> int:
        """Tokens left for text. All short titles leave the same, so a renamed copy is cut in the same places."""
        return self.max_tokens - max(len(self._tokenizer.encode(f"{title}\n")), self.max_tokens // 8)

    def title(self, headings: Sequence[str]) -> str:
        """The path of `headings` in a third of a passage at most. The middle goes first, outermost first."""
        kept, room = list(headings), self.max_tokens // 3
        while len(kept) > 2 and self.count(" > ".join(kept)) > room:
            del kept[1]
        title = " > ".join(kept)
        return title[: self._cut(title, room)].rstrip(" >")

    def split(self, title: str, pieces: Iterable[str]) -> Iterator[str]:
        """The text that `pieces` add up to, as passages for `title`. Holds one piece and one passage at a time."""
        room = self.room(title)
        rest = ""
        for piece in pieces:
            rest += piece
            if len(rest) > 2 * self._max_chars:
                rest, start = _tidy(rest), 0
                while len(rest) - start > self._max_chars:
                    start = yield from self._take(title, rest, start, room)
                rest = rest[start:]
        rest, start = _tidy(rest).rstrip(), 0
        while start < len(rest):
            start = yield from self._take(title, rest, start, room)

    def _take(self, title: str, text: str, start: int, room: int) -> Generator[str, None, int]:
        """Yields the passage that begins at `start`, unless it is blank, and returns where it ends."""
        window = text[start : start + self._max_chars + 1]
        if blank := len(window) - len(window.lstrip()):
            return start + blank
        if len(window) <= 4 * room and len(self._tokenizer.encode(f"{title}\n{window}")) <= room:
            yield window.rstrip()  # Most texts fit whole, and are then tokenised once and not twice.
            return start + len(window)
        end = self._cut(window, room)
        # Tokens are not additive: a cut word, or the seam with the title, can cost more than it did in place.
        while end > 1 and not self.fits(title, window[:end].rstrip()):
            end = _last_break(window, end - 1)
        yield window[:end].rstrip()
        return start + end

    def _cut(self, text: str, room: int) -> int:
        """Where to end a beginning of `text` that has at most `room` tokens."""
        for chars in (self._max_chars * 5 // 8, self._max_chars):  # Most text needs only the first.
            offsets = self._tokenizer.encode(text[:chars], add_special_tokens=False).offsets
            if len(offsets) > room + _MIN_TOKENS or len(text) <= chars:
                break
        limit = offsets[room][0] if len(offsets) > room else self._max_chars
        return len(text) if len(text) <= limit else _last_break(text, max(limit, 1))


def _last_break(text: str, limit: int) -> int:
    """The best break up to `limit` that leaves a passage at least a third full."""
    for pattern in _BREAKS:
        ends = [match.end() for match in pattern.finditer(text, limit // 3, limit + 1) if match.end() <= limit]
        if ends:
            return ends[-1]
    return limit


def _tidy(text: str) -> str:
    return _BLANK_LINES.sub("\n\n", _TRAILING_SPACE.sub("", text))
