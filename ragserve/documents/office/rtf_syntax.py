"""The syntax of Rich Text Format: groups, control words, and text decoded by the font that it is set in."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import IO

from ragserve.documents.blocks import Warn
from ragserve.documents.limits import CHUNK, check_depth
from ragserve.documents.markup import marks

Token = tuple[str, str, int | None]
"""`{`, `}`, `word` or `text`; the word or the text; and a word's number."""

_TOKEN = re.compile(rb"\\([a-zA-Z]{1,32})(-?\d{1,10})? ?|\\'([0-9a-fA-F]{2})|\\(.)|([{}])|([^\\{}\r\n]+)|[\r\n]+", re.S)
_LONGEST_TOKEN = 64
_CHARACTER_SETS = {77: 10000, 128: 932, 129: 949, 134: 936, 136: 950, 161: 1253, 162: 1254, 163: 1258, 177: 1255}
_CHARACTER_SETS |= {178: 1256, 186: 1257, 204: 1251, 222: 874, 238: 1250}
_CODE_PAGES = {"mac": 10000, "pc": 437, "pca": 850}
_SYMBOLS = {b"~": b" ", b"_": b"-", b"\\": b"\\", b"{": b"{", b"}": b"}"}
_SYMBOL_WORDS = {b"*": "*", b"\n": "par", b"\r": "par", b"\t": "tab"}


@dataclass
class _Font:
    name: str = ""
    code_page: int | None = None


@dataclass
class _FontState:
    font: int = 0
    fallback_bytes: int = 1
    in_fonts: bool = False
    is_extra: bool = False


def tokens(file: IO[bytes], warn: Warn) -> Iterator[Token]:
    decoder = _TextDecoder()
    for match in _matches(file):
        word, number, byte, symbol, brace, plain = match.groups()
        if byte or plain or symbol in _SYMBOLS:
            decoder.add(bytes.fromhex(byte.decode()) if byte else plain or _SYMBOLS[symbol])
        elif word == b"u" and number:
            decoder.add_unicode(int(number))
        elif word or brace or symbol in _SYMBOL_WORDS:
            token = (
                (brace.decode(), "", None) if brace else ("word", _name(word, symbol), int(number) if number else None)
            )
            yield from decoder.take()
            decoder.follow(token)
            yield token
            if brace and not decoder.depth:
                return
        if decoder.is_full:
            yield from decoder.take(final=False)
    yield from decoder.take()
    warn("it ends in the middle, so the file may be cut short; copy it again")


def _name(word: bytes | None, symbol: bytes) -> str:
    return word.decode() if word else _SYMBOL_WORDS[symbol]


def _matches(file: IO[bytes]) -> Iterator[re.Match[bytes]]:
    """Passes over the bytes that follow `\\bin`, which may look like anything."""
    start = 0
    while data := file.read(CHUNK):
        is_last = len(data) < CHUNK
        consumed = len(data)
        for match in _TOKEN.finditer(data):
            if not is_last and match.start() > len(data) - _LONGEST_TOKEN:
                consumed = match.start()
                break
            consumed = len(data) if is_last else match.end()
            if match[1] == b"bin":
                consumed = match.end() + max(int(match[2] or 0), 0)
                break
            yield match
        start += consumed
        file.seek(start)


class _TextDecoder:
    def __init__(self) -> None:
        self._groups = [_FontState()]
        self._fonts: dict[int, _Font] = {}
        self._code_page, self._default_font = 1252, 0
        self._text, self._bytes, self._to_skip = "", b"", 0

    @property
    def depth(self) -> int:
        return len(self._groups) - 1

    @property
    def is_full(self) -> bool:
        return len(self._bytes) + len(self._text) > CHUNK

    def add(self, data: bytes) -> None:
        self._bytes += data[self._to_skip :]
        self._to_skip = max(self._to_skip - len(data), 0)

    def add_unicode(self, code: int) -> None:
        """It is followed by a stand-in for older programs."""
        self._decode(final=True)
        self._text += chr(code % 0x10000)
        self._to_skip = self._groups[-1].fallback_bytes

    def take(self, final: bool = True) -> Iterator[Token]:
        self._decode(final)
        text, self._text, group = self._text, "", self._groups[-1]
        font = self._fonts.get(group.font, _Font())
        if group.in_fonts:
            font.name += "" if group.is_extra else text.rstrip(";")[:40]
        elif text:
            paired = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
            yield "text", marks.symbols(paired, font.name.strip()), None

    def follow(self, token: Token) -> None:
        group, self._to_skip = self._groups[-1], 0
        match token:
            case "{", _, _:
                self._groups.append(replace(group))
                check_depth(self.depth)
            case "}", _, _:
                self._groups = self._groups[:-1] or self._groups
            case _, "fonttbl", _:
                group.in_fonts = True
            case _, "*", _:
                group.is_extra = True
            case _, "f", int(number):
                group.font = number
                self._fonts.setdefault(number, _Font())
            case _, "deff", int(number):
                group.font = self._default_font = number
            case _, "plain", _:
                group.font = self._default_font
            case _, "fcharset", int(number) if group.font in self._fonts:
                self._fonts[group.font].code_page = 1252 if number == 0 else _CHARACTER_SETS.get(number)
            case _, "ansicpg", int(number):
                self._code_page = number or 1252
            case _, name, _ if name in _CODE_PAGES:
                self._code_page = _CODE_PAGES[name]
            case _, "uc", int(number):
                group.fallback_bytes = max(number, 0)

    def _decode(self, final: bool) -> None:
        if not self._bytes:
            return
        font = self._fonts.get(self._groups[-1].font, _Font())
        # Many programs mark every font as Western, and mean the document's code page.
        code_page = font.code_page if font.code_page not in (None, 1252) else self._code_page
        encoding = {10000: "mac_roman", 65001: "utf-8"}.get(code_page or 0, f"cp{code_page}")
        decoder = codecs.getincrementaldecoder("latin-1" if marks.is_symbol_font(font.name.strip()) else encoding)(
            "replace"
        )
        self._text += decoder.decode(self._bytes, final)
        self._bytes = decoder.getstate()[0]
